#include "models/gemma4/layer.h"

namespace tessera::gemma4 {
namespace {

// N(dense) + N(experts(N(x))), where the router reads N0(x) s / sqrt(D).
Tensor add_experts(Step& s, const ExpertWeights& w, Tensor x, Tensor dense, Tensor out) {
  const Tensor mixed = s.new_projection(x.cols);
  run_moe(s, s.rms_norm(x, w.router_norm), s.rms_norm(x, w.norm), w.moe, mixed, Write::kStore);
  const Normed normed = s.rms_norm(dense, w.dense_post_norm);
  s.device().run(RmsNormOp{normed});
  s.device().run(FromActivationsOp{normed.workspace, dense});
  return s.add_normed(dense, mixed, w.post_norm, 1, out);
}

}  // namespace

Tensor run_layer(Step& s, const Model& model, int index, Tensor x) {
  const auto& [attention, ffn, injection, scale] = model.layers[index];
  const Tensor qkv = s.project(s.rms_norm(x, attention.norm), *attention.qkv);
  const Activations heads = s.rotate_and_attend(qkv, attention.heads, {.scale = 1});
  if (!s.output_is_needed()) return x;
  const Tensor attended = s.project(heads, *attention.out);
  x = s.needed_rows(s.add_normed(x, attended, attention.post_norm));

  Tensor y = s.project(s.gated_linear(s.rms_norm(x, ffn.norm), *ffn.gate_up), *ffn.down);
  if (ffn.experts) y = add_experts(s, *ffn.experts, x, y, s.tensor(model.expert_sum, x.cols));
  if (!injection) return s.add_normed(x, y, ffn.post_norm, scale);
  x = s.add_normed(x, y, ffn.post_norm);

  const Tensor gate = s.project(x, *injection->gate);
  const Slice e = columns(s.carried(injection->embeddings), index * gate.cols, gate.cols);
  const Tensor injected = s.project(s.activate(gate, e, kGelu), *injection->out);
  return s.add_normed(x, injected, injection->post_norm, scale);
}

}  // namespace tessera::gemma4
