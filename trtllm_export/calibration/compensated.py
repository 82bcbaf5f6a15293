"""One layer by `--method gptq`: even out each input's channels, search the scales, and round with compensation."""

import torch
from torch import Tensor

from trtllm_export.calibration.gptq import Compensation, balancing_factors, search_scales, temper_
from trtllm_export.calibration.inputs import Inputs, Observer
from trtllm_export.calibration.store import Values
from trtllm_export.model.facts import facts_at
from trtllm_export.model.sites import Site, channels_of_rows
from trtllm_export.model.tables.slots import Slot
from trtllm_export.runtime.rounding import nearest_
from trtllm_export.stream.bands import read_values
from trtllm_export.targets.recipe import Item, Recipe

_FEWEST_TOKENS = 32  # that say anything of an input


class CompensatedLayer:
    def __init__(self, recipe: Recipe, seen: Observer, weight_scales: dict[Item, float]) -> None:
        """`weight_scales` are the tensor scales that are settled already."""
        assert recipe.scheme is not None
        self.recipe, self.scheme, self.seen, self.device = recipe, recipe.scheme, seen, seen.device
        self.weight_scales, self.dtype = weight_scales, getattr(torch, recipe.dtype)
        self.input_peaks: dict[Site, float] = {}  # as the kernels will meet them
        self.barely_reached: set[int] = set()  # experts
        self._divisors: dict[Slot, Tensor] = {}  # of a linear's rows, for the sake of the site that it feeds

    def quantise(self, sites: list[Site]) -> Values:
        """Backwards, since a site's factors may go into the rows of a linear before it."""
        for site in sorted(sites, key=lambda site: site.feeder not in self.recipe.site_of):
            yield from self._site(site, self.seen.sites.pop((site.name, site.expert), Inputs(None)))

    def _read(self, slot: Slot) -> Tensor:
        return torch.from_numpy(read_values(self.recipe.stack.views[slot])).to(self.device)

    def _site(self, site: Site, inputs: Inputs) -> Values:
        recipe = self.recipe
        weight = torch.cat([self._read(slot) for slot in site.slots])
        heights = [recipe.stack.views[slot].height for slot in site.slots]
        moments, factors = None, weight.new_ones(site.width)
        if inputs.tokens >= _FEWEST_TOKENS:
            moments = temper_(inputs.take_moments(), inputs.tokens)
            weight_energy = torch.stack([rows.square().sum(0) for rows in weight.split(128)]).sum(0)
            factors = self._factors(site, moments.diagonal(), weight_energy)
            moments.div_(factors).div_(factors[:, None])
        elif site.expert is not None:
            self.barely_reached.add(site.expert)
        yield from self._undo(site, factors)
        self.input_peaks[site] = (inputs.peaks / factors).max().item()
        weight *= factors
        for slot, rows in zip(site.slots, weight.split(heights), strict=True):
            if slot in self._divisors:
                rows /= self._divisors.pop(slot)
        on_grid, scales = self._round(site, weight, moments, inputs.tokens)
        for slot, rows in zip(site.slots, on_grid.split(heights), strict=True):
            yield Item.of("codes", slot), self.scheme.pack(rows.contiguous().cpu().numpy())
        for slot, rows in zip(site.slots, scales.split(heights), strict=True) if self.scheme.scales_name else ():
            yield Item.of("scales", slot), self.scheme.encode_scales(rows.cpu().numpy())

    def _factors(self, site: Site, energy: Tensor, weight_energy: Tensor) -> Tensor:
        if self.recipe.folds_into(site):
            channels = self._channels(site)
            factors = torch.empty_like(energy)
            factors[channels] = balancing_factors(energy[channels].sum(1), weight_energy[channels].sum(1))[:, None]
            return factors
        if self.recipe.pre_scale(site):  # whose stored reciprocal must be exact
            return balancing_factors(energy, weight_energy).reciprocal().to(self.dtype).float().reciprocal()
        return torch.ones_like(energy)

    def _channels(self, site: Site) -> Tensor:
        assert site.feeder is not None
        rows = self.recipe.stack.views[site.feeder].height
        head_size = facts_at(self.recipe.stack.spec, site.layer)["head_size"] or 1
        return torch.tensor(channels_of_rows(rows, site.width, head_size), device=self.device)

    def _undo(self, site: Site, factors: Tensor) -> Values:
        """Has the site's input divided by `factors`, either by what feeds it or by the kernel."""
        feeder = self.recipe.folds_into(site)
        if pre_scale := self.recipe.pre_scale(site):
            yield pre_scale, (torch.ones_like(factors) if feeder else 1 / factors).cpu().numpy()
        if feeder:
            self._divisors[feeder] = divisors = factors[self._channels(site)[:, :1]]
            for slot in self.recipe.smoothed_vectors(site):
                yield Item.of("smoothed", slot), (self._read(slot) / divisors).cpu().numpy()

    def _round(self, site: Site, weight: Tensor, moments: Tensor | None, tokens: int) -> tuple[Tensor, Tensor]:
        """The values on the grid, and the scales of their blocks."""
        scheme, tensor_scale, scales = self.scheme, 1.0, weight.new_ones(len(weight), 1)
        if scheme.tensor_scale_name:
            own = scheme.tensor_scale(max(weight.max().item(), -weight.min().item()))
            tensor_scale = self.weight_scales.setdefault(self.recipe.tensor_scale(site), own)
        if scheme.scales_name:
            energy = weight.new_ones(site.width) if moments is None else moments.diagonal() / moments.diagonal().mean()
            scales = search_scales(weight, energy, scheme, tensor_scale, self.dtype)
        steps = scales * tensor_scale
        if moments is None:
            blocks = weight.unflatten(1, (steps.shape[1], -1)) / steps[..., None]
            return nearest_(blocks, scheme.grid).flatten(1), scales
        return Compensation(moments, tokens).round(weight, steps, scheme.grid), scales
