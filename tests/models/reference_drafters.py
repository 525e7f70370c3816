"""Drives the tiny drafters' modules in transformers and speculators, round by round, in float32.

As in llama.cpp, an MTP or EAGLE layer reads its own output for each further draft, and position 0
has a hidden state of zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import drafter_models as tiny
import qwen35_models as qwen35
import speculators
import torch
from deepseek4_models import write_folder
from make_model_goldens import load
from tiny_gemma4 import SLIDING, write_tiny_gemma
from transformers.modeling_layers import MtpModel

RULED_OUT = -1e9


class Reference:
    target: Any
    drafts_blocks = False

    def read(self, tokens: list[int]) -> Any:
        """What the drafter takes from the target's pass over a text."""
        raise NotImplementedError

    def logits(self, read: Any, tokens: list[int], count: int) -> Iterator[torch.Tensor]:
        """Of each draft after `tokens`. The caller appends that draft before it takes the next."""
        raise NotImplementedError


def input_of(module: Any, run: Callable[[], Any]) -> tuple[torch.Tensor, Any]:
    """What `module` is given during run(), and the result of that."""
    seen = []
    with module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        result = run()
    return seen[0][0], result


def mask_of(visible: torch.Tensor) -> torch.Tensor:
    return torch.where(visible, 0.0, -torch.inf)[None, None]


class Recurrent(Reference):
    def step(self, ids: torch.Tensor, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The last row's logits and its state. states[p] is the one before ids[0, p]."""
        raise NotImplementedError

    def logits(self, read: Any, tokens: list[int], count: int) -> Iterator[torch.Tensor]:
        states = torch.vstack([torch.zeros_like(read[:1]), read[: len(tokens) - 1]])
        for _ in range(count):
            logits, state = self.step(torch.tensor([tokens]), states)
            states = torch.vstack([states, state[None]])
            yield logits


class QwenMtp(Recurrent):
    def __init__(self, name: str, folder: Path) -> None:
        model = qwen35.describe(name)
        self.has_streams = model.arch == "qwen4exp"
        kind = "indexed_attention" if self.has_streams else "full_attention"
        config = qwen35.hub_config(model) | {"num_mtp_layers": 1, "mtp_layer_types": [kind]}
        self.target = load(write_folder(folder, config, qwen35.hub_tensors(model)))
        self.head = MtpModel.from_pretrained(self.target).eval()

    def state(self, owner: Any, run: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, Any]:
        """Flash-Next's is the input of the last mix, and the others' is the output."""
        if self.has_streams:
            return input_of(owner.hyper_connection_mixer, run)
        output = run()
        return output[0], output

    def read(self, tokens: list[int]) -> Any:
        model = self.target.model
        return self.state(model, lambda: model(torch.tensor([tokens])).last_hidden_state)[0]

    def step(self, ids: torch.Tensor, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        positions = torch.arange(ids.shape[1]).expand(4, 1, -1)
        own, output = self.state(
            self.head.layers[0],
            lambda: self.head.forward_layer(0, states[None], positions, None, input_ids=ids),
        )
        return self.head.shared_head(output[0, -1]), own[-1]


class DeepSeekMtp(Recurrent):
    """transformers lacks this head. It is a model of one layer, with the input of llama.cpp's."""

    def __init__(self, _: str, folder: Path) -> None:
        config, tensors = tiny.deepseek4_hub()
        own = {k[6:]: tensors.pop(k) for k in list(tensors) if k.startswith("mtp.0.")}
        self.target = load(write_folder(folder / "model", config, tensors))
        inputs = ("enorm", "hnorm", "e_proj", "h_proj")
        self.input = {name: torch.tensor(own.pop(f"{name}.weight")) for name in inputs}
        tensors = {k: v for k, v in tensors.items() if ".layers." not in k}
        tensors["model.norm.weight"] = own.pop("norm.weight")
        for part in ("fn", "base", "scale"):
            tensors[f"model.hc_head.hc_{part}"] = own.pop(f"hc_head_{part}")
        tensors |= {f"model.layers.0.{name}": values for name, values in own.items()}
        config |= {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
        self.head = load(write_folder(folder / "head", config, tensors))

    def read(self, tokens: list[int]) -> Any:
        return input_of(self.target.model.hc_head, lambda: self.target(torch.tensor([tokens])))[0]

    def project(self, x: torch.Tensor, side: str) -> torch.Tensor:
        eps = self.head.config.rms_norm_eps
        normed = torch.nn.functional.rms_norm(x, x.shape[-1:], self.input[f"{side}norm"], eps)
        return normed @ self.input[f"{side}_proj"].T

    def step(self, ids: torch.Tensor, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        model = self.head.model
        streams = self.project(model.embed_tokens(ids), "e")[:, :, None] + self.project(states, "h")
        with model.layers[0].register_forward_pre_hook(lambda *_: (streams,)):
            own, output = input_of(model.hc_head, lambda: self.head(ids))
        return output.logits[0, -1], own[-1]


class Assistant(Reference):
    """As in llama.cpp, a window counts the position of the query."""

    def __init__(self, name: str, folder: Path) -> None:
        self.target = load(write_tiny_gemma(tiny.ASSISTED, folder / "model"))
        own = tiny.write_drafter(folder / "head", tiny.assistant_config(), tiny.hub_tensors(name))
        self.head = load(own)

    def read(self, tokens: list[int]) -> Any:
        options = {"output_hidden_states": True, "return_shared_kv_states": True}
        return self.target(torch.tensor([tokens]), use_cache=False, **options)

    def logits(self, read: Any, tokens: list[int], count: int) -> Iterator[torch.Tensor]:
        position = len(tokens) - 1
        first = max(position + 1 - self.head.config.text_config.sliding_window, 0)
        shared = {
            kind: tuple(part[:, :, first if kind == SLIDING else 0 : position] for part in pair)
            for kind, pair in read.shared_kv_states.items()
        }
        state = read.hidden_states[-1][:, position - 1 : position]
        for _ in range(count):
            embedded = self.target.get_input_embeddings()(torch.tensor([tokens[-1:]]))
            output = self.head(
                inputs_embeds=torch.cat([embedded, state], -1),
                position_ids=torch.tensor([[position]]),
                shared_kv_states=shared,
            )
            state = output.last_hidden_state
            yield output.logits[0, -1]


class Speculator(Reference):
    def __init__(self, name: str, folder: Path) -> None:
        model = qwen35.describe(tiny.TARGET)
        self.target = load(
            write_folder(folder, qwen35.hub_config(model), qwen35.hub_tensors(model))
        )
        self.keys: dict[str, Any] = tiny.describe(name).hparams
        config = speculators.SpeculatorModelConfig.from_dict(tiny.speculators_config(name))
        config.transformer_layer_config._attn_implementation = "eager"
        self.head = speculators.SpeculatorModel.registered_model_class_from_config(config)(config)
        tables = {"embed_tokens.weight": self.target.model.embed_tokens.weight}
        tables["lm_head.weight"] = self.target.lm_head.weight
        own = {name: torch.tensor(values) for name, values in tiny.hub_tensors(name).items()}
        missing, unexpected = self.head.eval().load_state_dict(tables | own, strict=False)
        assert not unexpected and all(key.startswith(("verifier", "t2d")) for key in missing)

    def taps(self, tokens: list[int]) -> torch.Tensor:
        states = self.target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([states[layer][0] for layer in self.head.target_layer_ids], -1)

    def by_token(self, logits: torch.Tensor) -> torch.Tensor:
        if self.head.d2t is None:
            return logits
        tokens = self.head.d2t + torch.arange(len(logits))
        return torch.full([self.target.config.vocab_size], RULED_OUT).scatter(0, tokens, logits)


class Eagle3(Speculator, Recurrent):
    def read(self, tokens: list[int]) -> Any:
        taps, head = self.taps(tokens), self.head
        if head.input_norm is not None:
            taps = head.input_norm(taps)
        if head.fc_norm is not None:
            pairs = zip(head.fc_norm, taps.chunk(len(head.fc_norm), -1), strict=True)
            taps = torch.cat([norm(tap) for norm, tap in pairs], -1)
        return head.fc(taps)

    def step(self, ids: torch.Tensor, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        head, positions = self.head, torch.arange(ids.shape[1])
        x = torch.cat([head.embed_tokens(ids), states[None]], -1)
        state = head.layers[0](
            x,
            attention_mask=mask_of(positions <= positions[:, None]),
            position_embeddings=head.rotary_emb(x, positions[None]),
        )[0, -1]
        normed = head.norm(state)
        return self.by_token(head.lm_head(normed)), normed if head.config.norm_output else state


class DFlash(Speculator):
    """A window ends at the last key that a row sees. The logits' scale and cap are z-lab's."""

    drafts_blocks = True

    def read(self, tokens: list[int]) -> Any:
        return self.head.hidden_norm(self.head.fc(self.taps(tokens)))

    def run_block(self, context: torch.Tensor, block: list[int]) -> torch.Tensor:
        head, keys = self.head, torch.arange(len(context) + len(block))
        x = head.embed_tokens(torch.tensor([block]))
        for index, layer in enumerate(head.layers):
            slides = index in head.sliding_window_indices
            causal = slides and not head.sliding_window_non_causal
            last = (keys[len(context) :] if causal else keys[-1:].expand(len(block)))[:, None]
            window = head.sliding_window if slides else len(keys)
            x = layer(
                hidden_states=x,
                target_hidden=context[None],
                attention_mask=mask_of((keys <= last) & (keys > last - window)),
                position_embeddings=head.rotary_emb(x, keys[None]),
            )
        return torch.as_tensor(head.norm(x[0]))

    def logits(self, read: Any, tokens: list[int], count: int) -> Iterator[torch.Tensor]:
        head = self.head
        masks = count - 1 if head.config.sample_from_anchor else count
        block = tokens[-1:] + [head.config.mask_token_id] * masks
        for hidden in self.run_block(read[: len(tokens) - 1], block)[-count:]:
            logits = head.lm_head(hidden) * self.keys.get("logit_scale", 1)
            if cap := self.keys.get("final_logit_softcapping"):
                logits = cap * torch.tanh(logits / cap)
            previous = torch.tensor(tokens[-1])
            if hasattr(head, "candidate_selector"):
                chosen = head.candidate_selector.select(logits, hidden, previous)
                logits = torch.full_like(logits, RULED_OUT).scatter(0, *chosen)
            if hasattr(head, "markov_head"):
                logits += head.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
            yield self.by_token(logits)


REFERENCES: dict[str, Callable[[str, Path], Reference]] = {
    **dict.fromkeys((*qwen35.MTP_MODELS, qwen35.FLASH_NEXT_MTP), QwenMtp),
    tiny.DEEPSEEK4_MTP: DeepSeekMtp,
    tiny.ASSISTANT: Assistant,
    **dict.fromkeys(tiny.BLOCK_DRAFTERS, DFlash),
    **dict.fromkeys((tiny.EAGLE3, tiny.EAGLE31), Eagle3),
}
