"""Metrics."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_metrics() -> dict[str, tl.Lazy]:
    return {
        "Accuracy": tl.Lazy(f"{__name__}.figures:Accuracy"),
        "BinaryAccuracy": tl.Lazy(f"{__name__}.figures:BinaryAccuracy"),
        "TopKAccuracy": tl.Lazy(f"{__name__}.figures:TopKAccuracy"),
        "MSE": tl.Lazy(f"{__name__}.figures:MSE"),
        "MAE": tl.Lazy(f"{__name__}.figures:MAE"),
        "RMSE": tl.Lazy(f"{__name__}.figures:RMSE"),
        "Perplexity": tl.Lazy(f"{__name__}.figures:Perplexity"),
        "Precision": tl.Lazy(f"{__name__}.classes:Precision"),
        "Recall": tl.Lazy(f"{__name__}.classes:Recall"),
        "F1": tl.Lazy(f"{__name__}.classes:F1"),
        "AUC": tl.Lazy(f"{__name__}.classes:AUC"),
    }
