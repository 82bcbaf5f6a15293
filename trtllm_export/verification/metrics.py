"""Distances between two models' values."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from trtllm_export.verification.results import LogitErrors

LOGITS_AT_ONCE = 1 << 19


def row_errors(differences: Tensor, sizes: Tensor) -> Tensor:
    """Rows near zero, such as those of untrained tokens, are measured against a typical row instead."""
    typical = sizes[sizes > 0].median().nan_to_num()
    errors = differences / sizes.clamp_min(typical / 4).clamp_min(torch.finfo().tiny)
    return errors.nan_to_num(math.inf, math.inf)


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The root mean square over tokens, so that one token's huge activation hides no other's error."""
    if found.shape != expected.shape:
        return math.inf
    errors = row_errors(vector_norm(found - expected, dim=-1), vector_norm(expected, dim=-1))
    return errors.square().mean().sqrt().item() if errors.numel() else 0.0


class LogitSummary:
    """One model's logits at many positions, taken a block of the vocabulary at a time."""

    def __init__(self, targets: Tensor) -> None:
        self.targets = targets  # -1 where there is none
        self.log_total = torch.full(targets.shape, -math.inf, dtype=torch.float64)
        self.best = self.log_total.clone()
        self.choice = torch.zeros_like(targets)
        self.target_logit, self.sum, self.squares = (torch.zeros_like(self.best) for _ in range(3))
        self.width = 0

    def add(self, block: Tensor) -> None:
        """`block` is [positions, the next tokens of the vocabulary], in float64 on the CPU."""
        self.log_total = torch.logaddexp(self.log_total, block.logsumexp(-1))
        best, choice = block.max(-1)
        self.choice = torch.where(best > self.best, choice + self.width, self.choice)
        self.best = torch.maximum(best, self.best)
        places = self.targets - self.width
        inside = (places >= 0) & (places < block.shape[1])
        self.target_logit[inside] = block[inside, places[inside]]
        self.sum += block.sum(-1)
        self.squares += block.square().sum(-1)
        self.width += block.shape[1]

    @property
    def spread(self) -> Tensor:
        return (self.squares / self.width - (self.sum / self.width).square()).clamp_min(0).sqrt()

    @property
    def perplexity(self) -> float | None:
        losses = (self.log_total - self.target_logit)[self.targets >= 0]
        return losses.mean().exp().item() if len(losses) else None


class LogitComparison:
    def __init__(self, targets: Tensor) -> None:
        self.model, self.original = LogitSummary(targets), LogitSummary(targets)
        self.gap, self.gap_sum, self.gap_squares, self.largest = torch.zeros(4, len(targets), dtype=torch.float64)

    def add(self, found: Tensor, expected: Tensor) -> None:
        found, expected = found.cpu().double(), expected.cpu().double()
        before = self.original.log_total
        self.model.add(found)
        self.original.add(expected)
        # The original's expectation of the gap between the logits, rescaled as its normaliser grows.
        total, gaps = self.original.log_total, expected - found
        self.gap = self.gap * (before - total).exp() + ((expected - total[:, None]).exp() * gaps).sum(-1)
        self.gap_sum += gaps.sum(-1)
        self.gap_squares += gaps.square().sum(-1)
        self.largest = torch.maximum(self.largest, gaps.abs().amax(-1))

    def result(self) -> LogitErrors:
        model, original = self.model, self.original
        variance = self.gap_squares / model.width - (self.gap_sum / model.width).square()  # a shift changes nothing
        return LogitErrors(
            positions=len(self.gap),
            largest_error=self.largest.max().item(),
            relative_error=row_errors(variance.clamp_min(0).sqrt(), original.spread).square().mean().sqrt().item(),
            kl=(self.gap - original.log_total + model.log_total).mean().clamp_min(0).item(),
            top1_agreement=(model.choice == original.choice).double().mean().item(),
            original_perplexity=original.perplexity,
            model_perplexity=model.perplexity,
        )
