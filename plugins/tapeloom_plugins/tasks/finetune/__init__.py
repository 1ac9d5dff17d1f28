"""Fine-tuning a trained model, from Python, from the command line or from MNN's JSON."""

import tapeloom as tl


@tl.hookimpl
def tapeloom_tasks() -> dict[str, tl.Lazy]:
    return {
        "finetune": tl.Lazy(f"{__name__}.task:finetune"),
        "write_gradients": tl.Lazy(f"{__name__}.task:write_gradients"),
        "prepare_finetuning": tl.Lazy(f"{__name__}.preparing:prepare_finetuning"),
        "replace_head": tl.Lazy(f"{__name__}.edits:replace_head"),
        "set_input_shapes": tl.Lazy(f"{__name__}.edits:set_input_shapes"),
        "inputs_to_parameters": tl.Lazy(f"{__name__}.edits:inputs_to_parameters"),
    }


@tl.hookimpl
def tapeloom_layers() -> dict[str, tl.Lazy]:
    return {
        "RepeatRows": tl.Lazy(f"{__name__}.layers:RepeatRows"),
        "SumOfSquares": tl.Lazy(f"{__name__}.layers:SumOfSquares"),
    }


@tl.hookimpl
def tapeloom_commands() -> dict[str, tl.Lazy]:
    return {"finetune": tl.Lazy(f"{__name__}.command:finetune")}
