"""Losses."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_losses() -> dict[str, tl.Lazy]:
    return {
        "CrossEntropy": tl.Lazy(f"{__name__}.classification:CrossEntropy"),
        "BinaryCrossEntropy": tl.Lazy(f"{__name__}.classification:BinaryCrossEntropy"),
        "CTC": tl.Lazy(f"{__name__}.ctc:CTC"),
        "CRF": tl.Lazy(f"{__name__}.crf:CRF"),
        "MSE": tl.Lazy(f"{__name__}.regression:MSE"),
        "MAE": tl.Lazy(f"{__name__}.regression:MAE"),
        "Huber": tl.Lazy(f"{__name__}.regression:Huber"),
        "Value": tl.Lazy(f"{__name__}.regression:Value"),
    }


@tl.hookimpl
def tapeloom_services() -> dict[str, tl.Lazy]:
    return {
        "LeaveOut": tl.Lazy("tapeloom_plugins.training.masking.rewriting:leave_out"),
        "LogitsOf": tl.Lazy(f"{__name__}.logits:logits_of"),
        "WireLoss": tl.Lazy(f"{__name__}.functions:wire_loss"),
    }


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {"CRFScores": tl.Lazy(f"{__name__}.crf:CRFScores")}
