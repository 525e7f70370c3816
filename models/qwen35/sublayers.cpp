#include "models/qwen35/sublayers.h"

#include <algorithm>
#include <cmath>

#include "kernels/linear_attention/delta_head.h"
#include "kernels/sparse_attention/block_keys.h"

namespace tessera::qwen35 {

ModelShape describe(const std::string& family, const Config& config) {
  return {.family = family,
          .context = config.rope.context,
          .hidden_size = config.hidden_size,
          .attention = {config.head_shard.own},
          .residual_width = config.hidden_size,
          .activation_width = std::max({config.hidden_size, config.intermediate_size,
                                        config.query_width(), config.delta.shape.value_width()})};
}

Sublayers::Sublayers(const Config& config, ModelShape& shape) : config_(config), shape_(shape) {
  const size_t for_each_row = config.indexer ? config.indexer->workspace_bytes() : 0;
  workspace_ = shape.add_workspace(
      [for_each_row, net = config.delta.shape](Device& device, BatchLimits most) {
        return std::max(device.workspace_bytes(DeltaNetWorkspace{net, most.rows}),
                        for_each_row * most.rows);
      });
}

LayerShape& Sublayers::add_layer(const SequenceWeights& w) {
  shape_.projection_width = std::max(shape_.projection_width, w.in_width);
  LayerShape& layer = shape_.layers.emplace_back();
  if (std::holds_alternative<DeltaWeights>(w.between)) {
    layer = {.attention = std::nullopt,
             .state_bytes = config_.delta.shape.state_bytes(),
             .log_bytes = delta_log_bytes(config_.delta.shape)};
  } else if (config_.indexer) {
    layer = {.compressed = {{config_.indexer->ratio, kPooledKeySize}},
             .state_bytes = sizeof(OpenBlock),
             .log_bytes = sizeof(OpenBlock)};
  }
  return layer;
}

std::optional<Activations> Sublayers::mix_tokens(Step& s, Tensor in,
                                                 const SequenceWeights& w) const {
  return std::visit([&](const auto& own) { return run(s, in, own); }, w.between);
}

std::optional<Activations> Sublayers::run(Step& s, Tensor in, const DeltaWeights& w) const {
  DeltaNet net = config_.delta;
  net.conv = address_of(w.conv);
  net.decay_rate = address_of(w.decay_rate);
  net.decay_bias = address_of(w.decay_bias);
  net.norm = w.norm.on_device();
  const DeltaInputs inputs{w.qkv.of(in), w.z.of(in), w.alpha.of(in), w.beta.of(in)};
  const Activations out = s.new_activations(net.shape.value_width());
  s.device().run(DeltaNetOp{net, inputs, s.state(), s.batch(), s.memory(workspace_), out});
  return s.output_is_needed() ? std::optional(out) : std::nullopt;
}

std::optional<Activations> Sublayers::run(Step& s, Tensor in, const AttentionWeights& w) const {
  const float scale = 1 / std::sqrt(static_cast<float>(config_.heads.size));
  const Activations out =
      s.rotate_and_attend(w.qkv.of(in), w.heads, {.scale = scale, .selected = select(s, in, w)});
  if (!s.output_is_needed()) return std::nullopt;
  s.device().run(GateOp{out, w.gates.of(in)});
  return out;
}

// Writes the indexer's pooled keys, and selects blocks by them if the output is needed.
SelectedKeys Sublayers::select(Step& s, Tensor in, const AttentionWeights& w) const {
  if (!config_.indexer) return {};
  BlockIndexer indexer = *config_.indexer;
  indexer.query_norm = w.index_query_norm.on_device();
  indexer.key_norm = w.index_key_norm.on_device();
  indexer.frequencies = address_of(w.heads.frequencies);
  SelectedKeys selected;
  Device& device = s.device();
  const KvLayer pooled = s.compressed(0);
  device.run(PoolKeysOp{indexer, w.index_key.of(in), s.batch(), s.state(), pooled});
  if (s.output_is_needed())
    device.run(SelectBlocksOp{indexer, w.index_queries.of(in), s.batch(), pooled, s.cache(),
                              s.memory(workspace_), selected});
  return selected;
}

void Sublayers::experts(Step& s, Normed h, const FeedForwardWeights& w, Tensor out,
                        Write write) const {
  Device& device = s.device();
  const Tensor gate = s.new_projection(1);
  const Activations hidden = s.new_activations(w.gate_up->loaded->rows());
  // Only a lone row's norm is fused into each GEMM. In decode the router reads h before its norm.
  const Normed for_router = h;
  if (h.x.data != nullptr && (s.rows() > 1 || s.phase() == Phase::kPrefill)) {
    device.run(RmsNormOp{h});
    h = already_normed(h.workspace);
  }
  if (h.x.data != nullptr) {
    device.run(NormGemmOp{h, *w.shared_gate->loaded, gate});
    device.run(NormGatedGemmOp{h, *w.gate_up->loaded, hidden});
  } else {
    device.run(GemmOp{h.workspace, *w.shared_gate->loaded, gate});
    device.run(GatedGemmOp{h.workspace, *w.gate_up->loaded, hidden});
  }
  device.run(GateOp{hidden, gate});
  run_moe(s, s.phase() == Phase::kDecode ? for_router : h, h, *w.routed, out, write);
  s.add_projection(out, hidden, *w.down);
}

}  // namespace tessera::qwen35
