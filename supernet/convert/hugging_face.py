"""Writes a model as a folder for transformers, and checks what `from_pretrained` makes of it."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ...search_spaces import Arrangement, InputError, Span
from ...search_spaces.architecture import BlockSpec
from ..config import ModelConfig
from ..heads import Head
from ..network import Model
from ..pretrained import modeling_parsearch
from ..pretrained.loading import quietly, refusing
from ..pretrained.older_keys import add_older_keys
from ..route import Memory
from ..weights import read_tensors, write_tensors
from .decoders import Weights
from .layers import sizes
from .stock import Converted, as_stock

_CODE = Path(modeling_parsearch.__file__)
_TOLERANCE = 1e-3  # in log-probabilities: a larger difference is not from rounding
_CHECKED_TOKENS = 24
# Those of our settings that the modelling file reads under the same name.
_SHARED = {"norm", "norm_type", "norm_eps", "qk_norm", "bias", "admin", "encoder", "positions"}
_SHARED |= {"rope_base", "activation"}
_RENAMED = {
    "embedding.segments": "segments.weight",
    "embedding.places": "places.weight",
    "embedding.norm.": "embedding_norm.",
    "head.bias": "output.bias",
    "head.": "",
}


def auto_class(config: ModelConfig) -> str:
    tasks = {"label": "SequenceClassification", "span": "QuestionAnswering"}
    return "AutoModelFor" + tasks.get(config.head, "MaskedLM" if config.encoder else "CausalLM")


@torch.no_grad()
def write_folder(model: Model, span: Span, settings: dict[str, Any], folder: Path) -> Any:
    """Write the config, with these further `settings`, and the weights. Returns the config."""
    stock = as_stock(model, span.memory)
    model_type, model_settings, weights = stock or _as_custom(model, span)
    settings = model_settings | settings | {"vocab_size": model.vocabulary, "dtype": "float32"}
    auto = auto_class(model.config)
    with quietly():
        if stock:
            config = transformers.AutoConfig.for_model(model_type, **settings)
            model_class = getattr(transformers, auto)._model_mapping[type(config)]
        else:
            model_class = getattr(modeling_parsearch, auto.replace("AutoModel", "Parsearch"))
            classes = {"AutoConfig": model_class.config_class, auto: model_class}
            classes["AutoModel"] = modeling_parsearch.ParsearchModel
            named = {name: f"{_CODE.stem}.{each.__name__}" for name, each in classes.items()}
            config = model_class.config_class(auto_map=named, **settings)
            shutil.copyfile(_CODE, folder / _CODE.name)
        config.architectures = [model_class.__name__]
        config.save_pretrained(folder)
    add_older_keys(folder / "config.json")
    # Copies, because safetensors refuses tensors that share memory, as the parts of `qkv` do.
    tensors = {name: weight.detach().contiguous().clone() for name, weight in weights.items()}
    write_tensors(tensors, folder / "model.safetensors", {"format": "pt"})
    return config


def read_weights(model: Model, span: Span, folder: Path) -> None:
    """Give `model` the weights of the folder that `write_folder` wrote from one like it.

    The export only moves, scales and shifts single weights. So it is linear with a diagonal
    Hessian of the squared error, and one step of Newton's method undoes it, for every class.
    """
    stored = read_tensors(folder / "model.safetensors")[0]
    weights: list[Tensor] = list(model.parameters())

    def exported() -> Weights:
        return (as_stock(model, span.memory) or _as_custom(model, span)).weights

    def transposed(errors: list[Tensor]) -> tuple[Tensor, ...]:
        outputs = list(exported().values())
        return torch.autograd.grad(outputs, weights, errors, materialize_grads=True)

    with torch.no_grad():
        before = {name: tensor.clone() for name, tensor in exported().items()}
    if any(name not in stored or stored[name].shape != t.shape for name, t in before.items()):
        raise InputError(f"The weights in {folder} are no longer those of {model.architecture}.")
    steps = transposed([stored[name].float() - tensor for name, tensor in before.items()])
    with torch.no_grad():
        torch._foreach_add_(weights, 1)
        slopes = [tensor - before[name] for name, tensor in exported().items()]
        torch._foreach_sub_(weights, 1)
    curvatures = transposed(slopes)
    with torch.no_grad():
        for weight, step, curvature in zip(weights, steps, curvatures, strict=True):
            weight += step.div(curvature).where(curvature != 0, 0)
        is_same = all(t.allclose(stored[k].float(), 1e-4, 1e-4) for k, t in exported().items())
    if not is_same:
        raise InputError(
            f"The weights in {folder} cannot be taken back: the export has multiplied out its "
            "narrow embeddings, or has been trained in weights that parsearch's blocks lack. Go on "
            "from its run, or with transformers' Trainer."
        )


def write_generation_settings(context: int, special: dict[str, Any], folder: Path) -> None:
    """Sample as `parsearch generate` does, up to the context that the model was trained on."""
    settings = {"do_sample": True, "top_k": 0, "max_length": context} | special
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _as_custom(model: Model, span: Span) -> Converted:
    config = model.config
    is_scaled = config.scale_embedding and not config.encoder
    settings = (
        config.model_dump(include=_SHARED)
        | {
            "format_version": modeling_parsearch.FORMAT_VERSION,
            "blocks": [_describe_block(spec, config) for spec in model.architecture],
            "hidden_size": config.d_model,
            "num_attention_heads": config.n_heads,
            "num_hidden_layers": len(model.blocks) + 1,  # of the cache
            "head_dim": config.head_width,
            "max_position_embeddings": config.max_length if config.encoder else span.memory,
            "type_vocab_size": config.segments,
            "final_norm": config.norm == "pre" and config.final_norm,
            "embedding_scale": config.d_model**0.5 if is_scaled else 1,
            "cutoffs": config.cluster_edges(model.vocabulary)[1:-1],
            "clamp_len": span.clamp,
        }
    )
    weights = {"embedding.weight": model.embedding.vectors(torch.arange(model.vocabulary))}
    for name, weight in model.state_dict(keep_vars=True).items():
        if name.startswith("positions."):  # Transformer-XL's two biases, which all layers share.
            attending = (k for k, spec in enumerate(model.architecture) if spec.letter in "srw")
            weights |= {f"blocks.{k}.{name.partition('.')[2]}": weight[:, None] for k in attending}
        elif not any(part in name for part in (".tables.", ".projections.", ".gates.")):
            old = next((start for start in _RENAMED if name.startswith(start)), "")
            weights[_RENAMED.get(old, "") + name.removeprefix(old)] = weight
    if isinstance(model.head, Head):
        weights |= _output_layer(model.head, model)
        settings["tied"] = weights["output.weight"].equal(weights["embedding.weight"])
        if settings["tied"]:
            del weights["output.weight"]
    return Converted("parsearch", settings, weights)


def _describe_block(spec: BlockSpec, config: ModelConfig) -> dict[str, Any]:
    options = spec.settings.model_dump(exclude={"globals"})
    if (size := sizes(spec, config)) is None:  # An `r` or a `w`, which has the sizes of an `s`.
        heads = tuple(item for item in spec.options if item[0] in ("heads", "kv_heads"))
        return options | _describe_block(BlockSpec("s", heads), config) | {"letter": spec.letter}
    return {name: value for name, value in size._asdict().items() if value}


def _output_layer(head: Head, model: Model) -> Weights:
    """The output layer's weights, with the projections of narrow embeddings multiplied in."""

    def widened(weight: Tensor, projection: Tensor | None) -> Tensor:
        return weight if projection is None else weight @ projection.T

    clusters = head.clusters(model.embedding)
    weights = {"output.weight": torch.cat([widened(c.weight, c.projection) for c in clusters])}
    if head.gates is not None:
        weights |= dict(head.gates.named_parameters("output.gates"))
        weights["output.gates.weight"] = widened(head.gates.weight, clusters[0].projection)
    return weights


def read_folder(config: Any, folder: Path) -> Any:
    """The model that was just written. The modelling file is this package's, not the folder's."""
    module = modeling_parsearch if config.model_type == "parsearch" else transformers
    with refusing("transformers cannot load the exported model"):
        model_class = getattr(module, config.architectures[0])
        loaded, report = model_class.from_pretrained(folder, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"transformers finds no {missing[0]} in the exported model.")
    return loaded.eval()


@torch.no_grad()
def largest_difference(model: Model, span: Span, loaded: Any) -> float:
    """Compare the two models on a padded batch, and decoders also token by token."""
    random = torch.Generator().manual_seed(0)
    length = min(_CHECKED_TOKENS, model.config.max_length)
    tokens = torch.randint(model.vocabulary, (2, length), generator=random)
    with refusing("transformers cannot run the exported model"):
        compare = _encoder_outputs if model.config.encoder else _decoder_outputs
        pairs = compare(model.eval(), span, loaded, tokens)
    return require_close(pairs, str(model.architecture))


def require_close(pairs: list[tuple[Tensor, Tensor]], name: str) -> float:
    difference = float(torch.stack([(a - b).abs().max() for a, b in pairs]).max())
    if not difference < _TOLERANCE:
        raise InputError(
            f"{name} differs by {difference:.2g} in transformers {transformers.__version__}, so "
            "the export was not kept. That version may not be supported."
        )
    return difference


def _decoder_outputs(
    model: Model, span: Span, loaded: Any, tokens: Tensor
) -> list[tuple[Tensor, Tensor]]:
    padding, prompt = tokens.shape[1] // 4, tokens.shape[1] // 2
    mask = torch.ones_like(tokens)
    mask[1, :padding] = 0

    def ours(row: Tensor) -> Tensor:
        return model(row[None], Memory(Span(clamp=span.clamp)))[0]

    whole = loaded(tokens, attention_mask=mask, use_cache=False).logits.log_softmax(-1)
    generated = loaded.generate(
        tokens[:, :prompt],
        attention_mask=mask[:, :prompt],
        generation_config=transformers.GenerationConfig(
            max_new_tokens=3, do_sample=False, eos_token_id=[model.vocabulary], pad_token_id=0
        ),
        output_logits=True,
        return_dict_in_generate=True,
    )
    cached = torch.stack(generated.logits, 1).log_softmax(-1)
    pairs = []
    for row, start in enumerate([0, padding]):
        pairs.append((whole[row, start:], ours(tokens[row, start:])))
        pairs.append((cached[row], ours(generated.sequences[row, start:-1])[-3:]))
    return pairs


def _encoder_outputs(
    model: Model, span: Span, loaded: Any, tokens: Tensor
) -> list[tuple[Tensor, Tensor]]:
    length, head = tokens.shape[1], model.config.head
    real = torch.arange(length) < torch.tensor([[length], [length // 2]])
    types = (torch.arange(length) > length // 3).expand_as(tokens) * (model.config.segments > 1)
    ours = model(tokens, arrangement=Arrangement(real, types.long()))
    theirs = loaded(tokens, attention_mask=real.long(), token_type_ids=types.long())
    if head == "label":
        return [(theirs.logits, ours)]
    if head == "span":
        return [(torch.stack([theirs.start_logits, theirs.end_logits], -1)[real], ours[real])]
    return [(theirs.logits.log_softmax(-1)[real], ours[real])]
