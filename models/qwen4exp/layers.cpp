#include "models/qwen4exp/layers.h"

namespace tessera::qwen35 {

StreamLayers::StreamLayers(const Config& config, ModelShape& shape)
    : config_(config),
      sublayers_(config, shape),
      branch_(shape.add_carried(config.hidden_size)),
      gates_(shape.add_carried(kStreams)),
      workspace_(shape.add_workspace(
          [width = config.hidden_size, rank = config.mixer_rank](Device& device, BatchLimits most) {
            return device.workspace_bytes(GatedHcWorkspace{most.rows, width, rank});
          })) {
  shape.residual_width = kStreams * config.hidden_size;
}

StreamLayer StreamLayers::add_layer(Reader& read, WeightSet& weights) {
  StreamLayer w{
      read_mixer(read, weights, read.name("hc_attn", "attn_hyper_connection")), read.sequence(),
      read_mixer(read, weights, read.name("hc_ffn", "mlp_hyper_connection")), read.feed_forward()};
  sublayers_.add_layer(w.sequence);
  return w;
}

MixerWeights StreamLayers::read_mixer(Reader& read, WeightSet& weights, const Name& stem,
                                      int gates) const {
  const int all_streams = kStreams * config_.hidden_size;
  const auto own = [&](const char* gguf, const char* safetensors) {
    return Name{stem.gguf + "_" + gguf + ".weight",
                stem.safetensors + "." + safetensors + ".weight"};
  };
  std::vector<Part> down = {{own("down", "input_mix_weight_down"), config_.mixer_rank}};
  if (gates > 0) down.push_back({own("inject", "block_inject_weight"), gates});
  return {read.norm(own("norm", "hc_norm"), config_.hidden_size, kStreams),
          weights.resident(
              weights.stack(weights.take_parts(all_streams, down, own("down_inject", "")))),
          weights.resident(weights.matrix(config_.mixer_rank,
                                          {{own("up", "input_mix_weight_up"), all_streams}}))};
}

Tensor StreamLayers::run(Step& s, const StreamLayer& w, Tensor x, bool fresh,
                         const MixerWeights* head_mixer) const {
  const Activations h = mix(s, streams(s, x, fresh), w.sequence_mixer);
  const Tensor in = s.project(h, *w.sequence.in, s.new_projection(w.sequence.in_width));
  const std::optional<Activations> mixed = sublayers_.mix_tokens(s, in, w.sequence);
  if (!mixed) return x;
  s.project(*mixed, *w.sequence.out, s.carried(branch_));

  const auto finish = [&](Tensor rows) {
    const HyperConnections own = streams(s, rows);
    sublayers_.experts(s, already_normed(mix(s, own, w.ffn_mixer)), w.ffn, own.branch,
                       Write::kStore);
    if (head_mixer == nullptr) return rows;
    s.device().run(GatedHcMergeOp{own, head_mixer->on_device(), workspace(s), own.branch});
    s.leave_for_drafter(rows);
    return own.branch;
  };
  return finish(s.needed_rows(x, finish));
}

Activations StreamLayers::mix(Step& s, const HyperConnections& x, const MixerWeights& w) const {
  const Activations h = s.new_activations(config_.hidden_size);
  s.device().run(GatedHcMixOp{x, w.on_device(), workspace(s), h});
  return h;
}

}  // namespace tessera::qwen35
