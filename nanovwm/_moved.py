"""Keep the import paths and names of earlier releases working. Nothing else in the package uses an old name.

An old path gives the same module object as the new one. Nothing is imported until a program asks for it.
"""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Old -> new, inside the package. An entry is a module, or module:name for a name that was renamed or left its module.
# In module:name the module is given by its new path, on both sides. None is a package that has nothing left in it.
MOVED: dict[str, str | None] = {
    "pipelines": None,
    "tasks": None,
    "cli.eval": "world.cli.eval",
    "cli.eval_text": "text.cli.eval",
    "cli.image": "image.cli",
    "cli.inputs": "world.cli.inputs",
    "cli.plan": "world.cli.plan",
    "cli.recipe": "training.recipe",
    "cli.sample": "world.cli.sample",
    "cli.text": "text.cli.sample",
    "data.augment": "world.data.augment",
    "data.clips": "world.data.clips",
    "data.config": "world.data.config",
    "data.conversations": "text.data.conversations",
    "data.datasets": "world.data.datasets",
    "data.images": "image.data",
    "data.records": "text.data.records",
    "data.records.chat_file": "text.data.records.chat_file",
    "data.records.labels": "text.data.records.labels",
    "data.records.mimicit": "text.data.records.mimicit",
    "data.records.questions": "text.data.records.questions",
    "data.records.shots": "text.data.records.shots",
    "data.sources": "world.data.sources",
    "formats.amused": "image.amused",
    "formats.answerers": "text.formats.answerers",
    "formats.chat": "text.formats.chat",
    "formats.families": "text.formats.families",
    "formats.families.florence": "text.formats.families.florence",
    "formats.families.fuyu": "text.formats.families.fuyu",
    "formats.families.idefics": "text.formats.families.idefics",
    "formats.families.llama": "text.formats.families.llama",
    "formats.families.otter": "text.formats.families.otter",
    "formats.families.smolvlm": "text.formats.families.smolvlm",
    "formats.ivideogpt": "world.ivideogpt",
    "formats.kinds": "cli.kinds",
    "metrics.answers": "text.metrics",
    "metrics.control": "world.metrics.control",
    "metrics.page": "world.metrics.page",
    "metrics.report": "world.metrics.report",
    "models.answerer": "text.models.answerer",
    "models.davit": "text.models.davit",
    "models.florence": "text.models.florence",
    "models.fuyu": "text.models.fuyu",
    "models.generation": "text.models.generation",
    "models.idefics": "text.models.idefics",
    "models.mpt": "text.models.mpt",
    "models.otter": "text.models.otter",
    "models.smolvlm": "text.models.smolvlm",
    "models.uvit": "image.uvit",
    "pipelines.images": "image.model",
    "pipelines.text": "text.model",
    "tasks.amused": "image.tasks.amused",
    "tasks.codebooks": "training.codebooks",
    "tasks.dynamics": "world.tasks.dynamics",
    "tasks.heads": "world.tasks.heads",
    "tasks.instruct": "text.task",
    "tasks.pretrained": "training.pretrained",
    "tasks.token_cache": "world.data.token_cache",
    "tasks.tokenizer": "world.tasks.tokenizer",
    "tasks.video": "world.tasks.video",
    "tasks.vq": "image.tasks.vq",
    "world.planner": "world.planning.plan",
    "world.tuning": "world.fast",
    # top level and cli
    "ranks:count": "ranks:world_size",
    "ranks:summed": "ranks:all_reduce",
    "ranks:gathered": "ranks:all_gather",
    "ranks:on_first": "ranks:on_rank0",
    "ranks:joined": "ranks:process_group",
    "arguments:random_streams": "arguments:seeded_rngs",
    "ranks:PATIENCE": "ranks:TIMEOUT",
    "cli.main:DEMO_MODEL": "cli.flags:DEMO_MODEL",
    "cli.main:integer": "cli.flags:integer",
    # models
    "models.dynamics:stand_ins": "models.dynamics:mask_embeddings",
    "models.llama:Place": "models.llama:PositionInfo",
    "models.llama:rotate": "models.llama:apply_rope",
    "models.llama:locate": "models.llama:position_info",
    "models.maskgit:draw": "models.maskgit:sample",
    # formats
    # data and metrics
    "data.find:in_order": "data.find:natural_sort_key",
    "data.find:listed": "data.find:entries_in_container",
    "data.find:in_file": "data.find:entries_in_file",
    "data.find:under": "data.find:entries_under",
    "data.shapes:LEAST_OVERLAP": "data.shapes:MIN_IOU",
    "data.layouts.action_table:ACTION": "data.layouts.action_table:ACTION_COLUMN",
    "data.layouts.action_table:COUNTER": "data.layouts.action_table:COUNTER_COLUMN",
    "data.layouts.action_table:OTHER": "data.layouts.action_table:IGNORED_COLUMN",
    "data.layouts.hdf5:opened": "data.layouts.hdf5:open_file",
    "data.layouts.hdf5:member": "data.layouts.hdf5:find_member",
    "data.layouts.hdf5:read": "data.layouts.hdf5:load_array",
    "data.layouts.hdf5:list_demos": "data.layouts.robomimic:list_demos",
    "data.layouts.hdf5:open_demo": "data.layouts.robomimic:open_demo",
    "data.layouts.videos:numbered": "data.layouts.videos:camera_and_number",
    # training
    "cli.train:TASKS": "api:TASKS",
    "cli.train:load_config": "api:load_config",
    "cli.train:as_json": "training.recipe:as_json",
    "training.parallel:share_of": "training.parallel:local_shard",
    "training.optim:update_average": "training.optim:update_ema",
    "training.parallel:whole": "training.parallel:unsharded",
    "training.optim:trained": "training.optim:trainable_parameters",
    "training.batches:Share": "training.batches:MicroBatches",
    "training.batches:Shares": "training.batches:StepDataset",
    "training.batches:load_shares": "training.batches:load_steps",
    "training.batches:loaded": "training.batches:load_micro_batch",
    "training.batches:own_parts": "training.batches:split_for_rank",
    "training.codebooks:EXAMPLES_A_PASS": "training.codebooks:EXAMPLES_PER_PASS",
    "training.run_folder:publish": "training.exports:publish",
    "training.recipe:RIVALS": "training.recipe:EXCLUSIVE_KEYS",
    "training.recipe:expanded": "training.recipe:expand_mixture",
    # world
    "world.env:Judge": "world.env:FrameFunction",
    "world.model:MAX_FRAMES": "world.inputs:MAX_FRAMES",
    "world.model:MAX_OUTPUT_BYTES": "world.inputs:MAX_OUTPUT_BYTES",
    "world.planning.plan:LEAST_SPREAD": "world.planning.cem:MIN_STD",
    "world.planning.plan:likeness": "world.planning.costs:negative_goal_cost",
    "world.state:Anchor": "world.context:EncodedContext",
    "world.state:Draws": "world.state:Sampling",
    "world.state:spread": "world.context:repeat_rows",
    "world.fast:tune_tokenizer": "world.fast:fast_tokenizer",
    "world.fast:tune_sampler": "world.fast:fast_sampler",
    "world.fast:twin": "world.fast:copy_sharing_weights",
    # world.data
    "world.data.clips:columns": "world.data.clips:describe_steps",
    "world.data.config:Ingredient": "world.data.config:MixtureEntry",
    "world.data.datasets:MOST_NAMED": "world.data.loading:MAX_SKIPPED_SHOWN",
    "world.data.datasets:PUSHING_EPISODES": "world.data.loading:PUSHING_EPISODES",
    "world.data.datasets:usable": "world.data.loading:usable",
    "world.data.datasets:hold_out": "world.data.split:hold_out",
    "world.data.sources:mapped": "world.data.sources:read_mapped",
    "world.data.sources:cached": "world.data.sources:load_source",
    "world.data.clips:evenly": "data.episodes:evenly",
    # world.metrics and world.cli
    "world.metrics.report:ROWS_A_BATCH": "world.metrics.report:ROLLOUTS_PER_BATCH",
    "world.metrics.report:PIXELS_A_BATCH": "world.metrics.report:PIXELS_PER_BATCH",
    "world.metrics.report:SAMPLES_A_PASS": "world.metrics.report:SAMPLES_PER_PASS",
    "world.metrics.control:LEAST_DISTANCE": "world.metrics.control:MIN_DISTANCE",
    "world.metrics.control:EPISODES_A_BATCH": "world.metrics.control:EPISODES_PER_BATCH",
    "world.metrics.report:shuffled": "world.metrics.scorer:shuffled",
    "world.metrics.page:cell": "world.metrics.tables:cell",
    "world.metrics.page:as_text": "world.metrics.tables:as_text",
    "world.metrics.page:guesses": "world.metrics.page:predictors",
    "world.metrics.page:picture": "world.metrics.page:image_tag",
    "world.cli.plan:SHOWN": "world.cli.plan:SHOWN_EPISODES",
    "world.play:POLICY": "world.play:CONTENT_SECURITY_POLICY",
    # world.tasks
    # image
    "image.amused:PromptEncoder": "image.prompts:PromptEncoder",
    "image.amused:byte_prompts": "image.prompts:byte_prompts",
    "image.cli:fitted": "image.cli:read_and_crop",
    "image.data:MOST_DAMAGED": "image.data:MAX_DAMAGED",
    "image.model:CODES_A_BATCH": "image.model:CODES_PER_BATCH",
    "image.model:MAX_PICTURES": "image.model:MAX_IMAGES",
    "image.tasks.amused:JUDGED": "image.tasks.amused:ACCURACY_SAMPLES",
    "image.tasks.amused:SHOWN": "image.tasks.amused:PREVIEW_IMAGES",
    "image.tasks.amused:Trained": "image.tasks.amused:TrainableParts",
    "image.tasks.vq:SCORED": "image.tasks.vq:VALIDATION_IMAGES",
    "image.tasks.vq:SHOWN": "image.tasks.vq:PREVIEW_IMAGES",
    "image.uvit:ReadText": "image.uvit:CrossAttentionBlock",
    "image.uvit:ResponseNorm": "image.uvit:GlobalResponseNorm",
    # text.models
    "text.models.answerer:in_order": "text.models.answerer:features_in_text_order",
    "text.models.answerer:spliced": "text.models.answerer:fill_placeholders",
    "text.models.answerer:Glance": "text.models.answerer:CrossAttentionInputs",
    "text.models.answerer:glance": "text.models.answerer:cross_attention_inputs",
    "text.models.florence:OFFSET": "text.models.florence:POSITION_OFFSET",
    "text.models.florence:attention": "text.models.florence:attention_projections",
    "text.models.mpt:locate_with_alibi": "text.models.mpt:alibi_position_info",
    "text.formats.families:squashed": "text.formats.families:resize_to_square",
    "text.formats.families:only_side": "text.formats.families:fixed_resolution",
    "text.formats.families:refuse_others": "text.formats.families:refuse_unsupported",
    "text.formats.families:token": "text.formats.families:special_token_id",
    "text.formats.families.florence:TIME": "text.formats.families.florence:TEMPORAL_EMBEDDING",
    "text.formats.families.florence:COPIES": "text.formats.families.florence:EMBEDDING_COPIES",
    "text.formats.families.florence:PAIRS": "text.formats.families.florence:tag_pair",
    "text.formats.families.florence:expanded": "text.formats.families.florence:expand_task_tag",
    "text.formats.families.otter:centre": "text.formats.families.otter:centre_crop",
    "text.formats.families.smolvlm:cut_up": "text.formats.families.smolvlm:split_into_tiles",
    # the rest of text
    "text.formats.answerers:MOST_ADAPTERS": "formats.adapters:MAX_ADAPTERS",
    "text.model:ROWS_A_BATCH": "text.model:BATCH_SIZE",
    "text.model:make_ready": "text.model:prepare_for_inference",
    "text.model:on_model": "text.model:move_media",
    "text.model:answering": "text.model:generate_tokens",
    "text.model:as_text": "text.model:decode_answer",
    "text.model:pieces": "text.model:stream_answer",
    "text.task:SHOWN": "text.task:PREVIEW_EXAMPLES",
    "text.task:MERGED_UP_TO": "text.task:MAX_MERGED_PARAMETERS",
    "text.task:stacked": "text.task:repeated_blocks",
    "text.formats.answerers:family_file": "text.formats.answerers:family_module",
    "text.formats.answerers:grown": "text.formats.answerers:grow_vocabulary",
    "text.formats.answerers:put_weights": "text.formats.answerers:load_weights",
    "text.formats.answerers:rules_of": "text.formats.answerers:generation_rules",
    "text.formats.chat:MARKERS": "text.formats.chat:ANSWER_MARKERS",
    "text.formats.chat:CHUNK": "text.formats.chat:END_OF_CHUNK",
    "text.formats.chat:HEADER": "text.formats.chat:llama3_header",
    "text.data.conversations:MOST_NOTES": "text.data.conversations:MAX_SKIP_NOTES",
    "text.data.conversations:cut": "text.data.conversations:truncate",
    "text.data.records:some_of": "text.data.records:evenly_spaced",
    "text.data.records:existing": "text.data.records:checked_image_path",
    "text.data.records:key_of": "text.data.records:image_key",
    "text.data.records.chat_file:MARK": "text.data.records.chat_file:IMAGE_MARK",
    "text.data.records.labels:asked": "text.data.records.labels:label_conversations",
    "text.data.records.mimicit:Ingredient": "text.data.records.mimicit:MixtureEntry",
    "text.data.records.mimicit:plain_words": "text.data.records.mimicit:strip_symbols",
}


def old_name(module: str, name: str) -> Any:
    """The `__getattr__` of a module that once had `name`."""
    target = MOVED.get(f"{module}:{name}")
    if target is None:
        raise AttributeError(f"module 'nanovwm.{module}' has no attribute {name!r}")
    new_module, new_name = target.split(":")
    return getattr(importlib.import_module(f"nanovwm.{new_module}"), new_name)


def module_with_old_names(spec: ModuleSpec) -> ModuleType:
    module = ModuleType(spec.name)
    vars(module)["__getattr__"] = partial(old_name, spec.name.removeprefix("nanovwm."))
    return module


class Finder:
    """On `sys.meta_path`, it finds the modules that MOVED lists. It is the loader of the old paths, too."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "nanovwm":
            return None
        if module in MOVED:
            return ModuleSpec(name, self, is_package=MOVED[module] is None)  # type: ignore[arg-type]
        if not any(old.startswith(f"{module}:") for old in MOVED):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None:
            spec.loader.create_module = module_with_old_names  # type: ignore[union-attr, method-assign]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # a default, empty module

    def exec_module(self, module: ModuleType) -> None:
        new_path = MOVED[module.__name__.removeprefix("nanovwm.")]
        if new_path is not None:  # `import` returns whatever stands in sys.modules after this
            sys.modules[module.__name__] = importlib.import_module(f"nanovwm.{new_path}")
