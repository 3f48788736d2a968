"""What TRL's `fused_lm_head=True` gives, in plain operators. Its own loop would fix the number of tokens."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_IGNORED = -100


def token_scores(
    model: torch.nn.Module,
    *args: Any,
    fused_lm_head: bool,
    labels: Tensor,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Any = None,
    temperature: float | None = None,
    last: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """With `last`, only as many of the last tokens are scored as that has columns."""
    from trl.trainer.utils import FusedCausalLMOutput

    if last is not None:
        count, length = last.shape[1], labels.shape[1]
        shift_labels, places = (
            labels[:, length - count :],
            torch.arange(length - count - 1, length - 1, device=labels.device),
        )
        base: Any = getattr(model, "get_base_model", lambda: model)()
        kwargs |= {"logits_to_keep": places} if "logits_to_keep" in inspect.signature(base.forward).parameters else {}
    outputs = model(*args, **kwargs | {"use_cache": False})
    # The last position has no label. It is left out late, since a slice of the logits would be a copy of them.
    targets = F.pad(labels[:, 1:], (0, 1), value=_IGNORED) if shift_labels is None else shift_labels
    logits = outputs.logits[:, places] if last is not None and "logits_to_keep" not in kwargs else outputs.logits
    logits, mask = logits[:, logits.shape[1] - targets.shape[1] :].float(), targets != _IGNORED
    logits = logits if temperature is None else logits / temperature
    log_probs = -F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
    with torch.no_grad():
        normal, best = logits.log_softmax(-1), logits.argmax(-1)
        scores = {
            "entropy": -(normal.exp() * normal).sum(-1),
            "log_sum_sq_probs": (2 * normal).exp().sum(-1).log(),
            "mean_logits": logits.mean(-1),
            "is_top1": best == targets,
            "label_mask": mask,
        }
    scores = {name: x.masked_fill(~mask, 0) for name, x in (scores | {"log_probs": log_probs}).items()}
    loss = -log_probs.sum() / (mask.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch)
    if (aux_loss := getattr(outputs, "aux_loss", None)) is not None:
        loss = loss + getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0) * aux_loss  # type: ignore[union-attr, operator]
    scores = {name: x[:, :-1] for name, x in scores.items()} if shift_labels is None else scores
    return FusedCausalLMOutput(loss=loss, aux_loss=aux_loss, **scores)
