#include "models/layers/ffn.h"

#include <algorithm>

#include "models/layers/decoder.h"
#include "models/step/step.h"
#include "weights/file.h"

namespace tessera {

Tensor Ffn::feed_forward(Step& s, Tensor x) const {
  if (!s.output_is_needed()) return x;
  x = s.needed_rows(x);
  const Normed h = s.rms_norm(x, ffn_norm);
  if (!moe) {
    s.add_projection(x, s.gated_linear(h, *gate_up), *down);
  } else if (gate_up == nullptr) {
    run_moe(s, h, *moe, x, Write::kAdd);
  } else {
    const Activations hidden = s.new_activations(gate_up->loaded->rows());
    s.device().run(RmsNormOp{h});
    s.device().run(GatedGemmOp{h.workspace, *gate_up->loaded, hidden});
    run_moe(s, already_normed(h.workspace), *moe, x, Write::kAdd);
    s.add_projection(x, hidden, *down);
  }
  return x;
}

void Ffn::read_gated(WeightSet& weights, const Name& prefix, int hidden_size, int width,
                     bool fused) {
  const bool numbered = weights.has(within(prefix, "", "w1.weight"));
  const auto name = [&](const char* gguf, const char* safetensors) {
    return within(prefix, fmt::format("ffn_{}{}.weight", gguf, moe ? "_shexp" : ""),
                  numbered
                      ? fmt::format("{}.weight", numbered_name(safetensors))
                      : fmt::format("{}{}_proj.weight", moe ? "shared_experts." : "", safetensors));
  };
  gate_up = weights.gated_stack(
      weights.take_parts(hidden_size, {{name("gate", "gate"), width}, {name("up", "up"), width}},
                         fused ? name("up", "gate_up") : Name{}));
  down = weights.matrix(width, {{name("down", "down"), hidden_size}});
  weights.shard_ffn(gate_up, down);
}

GlmFfnReader::GlmFfnReader(const Settings& settings, WeightSet& weights, int hidden_size)
    : settings_(settings),
      weights_(weights),
      experts_(read_expert_shape(settings, hidden_size,
                                 {.count = {"expert_count", "n_routed_experts"}})),
      dense_width_(settings.size({"feed_forward_length", "intermediate_size"}, hidden_size)) {
  constexpr int kMaxWidth = 1 << 20;
  const Name count{"expert_shared_count", "n_shared_experts"};
  const int64_t width = int64_t{settings.count(count, 1)} * experts_.intermediate_size;
  if (width > kMaxWidth) settings.reject(count, "is too large");
  shared_width_ = static_cast<int>(width);
}

int GlmFfnReader::widest() const { return std::max(dense_width_, shared_width_); }

void GlmFfnReader::read(const Name& prefix, Ffn& w) const {
  if (is_dense_ffn(weights_, prefix))
    return w.read_gated(weights_, prefix, experts_.hidden_size, dense_width_);
  w.moe = {read_sigmoid_router(settings_, weights_, prefix, experts_,
                               settings_.format() != FileFormat::kGguf),
           read_experts(weights_, within(prefix, "", "experts"), experts_)};
  if (shared_width_ > 0) w.read_gated(weights_, prefix, experts_.hidden_size, shared_width_);
}

bool is_dense_ffn(const WeightSet& weights, const Name& prefix) {
  return weights.has(within(prefix, "ffn_up.weight", "up_proj.weight")) ||
         weights.has(within(prefix, "", "w3.weight"));
}

void require_activation(const Settings& settings, const char* key, const std::string& expected) {
  const std::string name = settings.text({"", key}, expected);
  if ((name == "swish" ? "silu" : name) != expected)
    settings.reject({"", key},
                    fmt::format("is {}, and only {} is supported", quote(name), expected));
}

}  // namespace tessera
