"""Everything about a build that can be settled before it starts, even before the checkpoint has been written."""

from dataclasses import dataclass
from pathlib import Path

from trtllm_export.deploy.building import fitness
from trtllm_export.deploy.building.adapters import adapter_flags
from trtllm_export.deploy.building.flags import BuildOptions, Settings, build_flags, choose_settings
from trtllm_export.deploy.upstream.gpus import Gpu, visible_gpus
from trtllm_export.deploy.upstream.toolchain import IMAGE, Tool, find_builder
from trtllm_export.sources.trtllm.checkpoint import Component, main_part


@dataclass(frozen=True)
class Recipe:
    """What to ask of trtllm-build. The same on any machine."""

    settings: Settings
    flags: dict[str, list[str]]  # by part, without the paths
    adapters: list[Path]
    image: str | None

    @property
    def notes(self) -> list[str]:
        return self.settings.notes


@dataclass(frozen=True)
class Builder:
    """A machine that is fit for a recipe."""

    tool: Tool
    gpus: list[Gpu]
    workers: list[str]  # the flag
    engine_bytes: int
    notes: list[str]


def make_recipe(parts: dict[str, Component], options: BuildOptions) -> Recipe:
    settings = choose_settings(parts, options)
    adapters = [Path(adapter).resolve() for adapter in options.get("adapters", ())]
    attached = adapter_flags(adapters, main_part(parts).model)
    flags = {name: [*build_flags(name, part, settings), *attached, *settings.passed] for name, part in parts.items()}
    return Recipe(settings, flags, adapters, options.get("image") or (IMAGE if options.get("docker") else None))


def check_builder(label: object, parts: dict[str, Component], recipe: Recipe) -> Builder:
    model = main_part(parts).model
    tool = find_builder(recipe.image)
    tool.check_flags(recipe.settings.passed)
    fitness.check_release(label, model, tool.version)
    gpus = visible_gpus()
    fitness.check_gpu(label, model, gpus[0])
    notes = fitness.check_memory(label, parts, recipe.settings, gpus)
    ranks = model.mapping.world_size
    # Worker n builds on GPU n, and all ranks must be built for one kind.
    alike = next((index for index, gpu in enumerate(gpus) if gpu.name != gpus[0].name), len(gpus))
    size = ranks * sum(fitness.weight_bytes(part, model.mapping.tp_size) for part in parts.values())
    return Builder(tool, gpus, ["--workers", str(min(ranks, alike))], int(size), notes)
