#include "models/deepseek4/layers.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/speculative/draft_log.h"

namespace tessera::deepseek4 {
namespace {

ModelShape describe(const Config& config, const Weights& weights) {
  HeadShape heads = config.heads;
  heads.heads = config.own_heads().count;
  ModelShape shape{
      .family = "deepseek4",
      .vocab = weights.vocab,
      .context = config.context,
      .hidden_size = config.hidden_size,
      .attention = {heads},
      .residual_width = kStreams * config.hidden_size,
      .projection_width = config.query_width() + config.index_heads * kIndexHeadSize,
      .branch_width = config.low_rank_width(),
      .activation_width = std::max({config.hidden_size, config.latent_width, config.query_width(),
                                    config.shared_hidden, config.low_rank_width(),
                                    config.index_heads * kIndexHeadSize})};
  for (const Layer& w : weights.layers) {
    shape.branch_width = std::max(shape.branch_width, w.attention.in_width);
    LayerShape& layer = shape.layers.emplace_back(LayerShape{.values_are_keys = true,
                                                             .state_bytes = w.attention.state_bytes,
                                                             .log_bytes = w.attention.state_bytes});
    for (const CompressorWeights& compressor : w.attention.compressors)
      layer.compressed.push_back({compressor.shape.ratio, compressor.shape.width});
  }
  return shape;
}

Compression compression(const Step& s, Tensor in, const AttentionWeights& w, int index) {
  const CompressorWeights& own = w.compressors[index];
  // A draft's log is a snapshot of the state.
  const StateLayer state = state_from(s.state(), own.state_offset, own.state_offset, w.state_bytes);
  Compression work{own.shape, own.values.of(in), own.gates.of(in), state, s.compressed(index)};
  work.compressor.bias = address_of(own.bias);
  work.compressor.norm = own.norm.on_device();
  work.compressor.frequencies = address_of(w.frequencies);
  return work;
}

}  // namespace

Layers::Layers(const Config& config, const Weights& weights)
    : config_(config), weights_(weights), shape_(describe(config, weights)) {}

void Layers::fill_rope_tables(Step& s) const {
  for (const auto& [frequencies, table] : {std::pair{weights_.plain_frequencies, plain_cos_sin_},
                                           {weights_.compressed_frequencies, compressed_cos_sin_}})
    if (frequencies != nullptr)
      s.device().run(RopeTableOp{address_of(frequencies), s.batch(), s.carried(table)});
}

Tensor Layers::run(Step& s, int index, Tensor x, bool fresh) const {
  const Layer& w = weights_.layers[index];
  const Tensor in = s.project(mix(s, x, w.attention_mixer, fresh), *w.attention.in);
  const Activations latent = cache_keys(s, in, w.attention);
  if (!s.output_is_needed()) return x;
  const Activations heads = attend(s, in, latent, w.attention);
  s.project(s.project(heads, *w.attention.grouped_out), *w.attention.out, s.carried(branch_));

  const auto finish = [&](Tensor rows) {
    feed_forward(s, mix(s, rows, w.ffn_mixer), w.ffn);
    if (index + 1 < shape_.layer_count()) return rows;
    const HyperConnections last = streams(s, rows);
    s.device().run(HcMergeOp{last, on_device(weights_.head_mixer), last.branch});
    s.leave_for_drafter(rows);
    return last.branch;
  };
  return finish(s.needed_rows(x, finish));
}

Tensor Layers::logits(Step& s, Tensor x) const {
  return s.logits(s.rms_norm(x, weights_.head_mixer.norm), *weights_.output);
}

// Hyper-connections.

Mixer Layers::on_device(const MixerWeights& w) const {
  return {.projection = address_of(w.projection),
          .base = address_of(w.base),
          .scale = address_of(w.scale),
          .norm_eps = config_.eps,
          .eps = config_.gate_eps,
          .iterations = config_.sinkhorn_iterations};
}

Activations Layers::mix(Step& s, Tensor x, const MixerWeights& w, bool fresh) const {
  const Activations h = s.new_activations(config_.hidden_size);
  s.device().run(HcMixOp{streams(s, x, fresh), on_device(w), w.norm.on_device(), h});
  return h;
}

// Attention.

const float* Layers::cos_sin(const Step& s, const AttentionWeights& w) const {
  return s.carried(w.compressors.empty() ? plain_cos_sin_ : compressed_cos_sin_).data;
}

// Writes all of the layer's KV cache and state, and returns the query latent c.
Activations Layers::cache_keys(Step& s, Tensor in, const AttentionWeights& w) const {
  std::array<Compression, kMaxCompressions> compressions;
  for (int i = 0; i < std::ssize(w.compressors); ++i) compressions[i] = compression(s, in, w, i);
  const KeyInputs keys{.latent = w.latent.of(in),
                       .latent_norm = w.latent_norm.on_device(),
                       .normed_latent = s.new_activations(w.latent.count),
                       .row = w.row.of(in),
                       .row_norm = w.row_norm.on_device(),
                       .cos_sin = cos_sin(s, w),
                       .window = s.cache(),
                       .compressions = std::span(compressions).first(w.compressors.size())};
  s.device().run(CacheKeysOp{keys, s.batch()});
  return keys.normed_latent;
}

Activations Layers::attend(Step& s, Tensor in, Activations latent,
                           const AttentionWeights& w) const {
  const Tensor q = s.project(latent, *w.queries, s.new_projection(w.queries->loaded->rows()));
  // The indexer's queries are allocated first, as attention's result will reuse their buffer.
  const Activations index_queries = s.new_activations(w.index_heads.count);
  const QueryInputs queries{.cos_sin = cos_sin(s, w),
                            .heads = w.heads.of(q),
                            .eps = config_.eps,
                            .queries = s.new_activations(w.heads.count),
                            .index_heads = w.index_heads.of(q),
                            .index_queries = index_queries};
  s.device().run(RopeQueriesOp{queries});
  return s.attention(queries.queries, {.scale = 1 / std::sqrt(float{kLatentHeadSize}),
                                       .sinks = address_of(w.sinks),
                                       .selected = select(s, in, index_queries, w),
                                       .cos_sin = queries.cos_sin});
}

// The compressed rows that each token attends to.
SelectedKeys Layers::select(Step& s, Tensor in, Activations queries,
                            const AttentionWeights& w) const {
  if (w.compressors.empty()) return {};
  const int ratio = w.compressors.front().shape.ratio;
  if (w.index_heads.count == 0) return {s.compressed(0), ratio};
  const Indexer indexer{queries, w.index_weights.of(in), s.compressed(1), ratio, config_.index_top};
  auto* rows = static_cast<int32_t*>(s.memory(selected_rows_));
  auto* counts = static_cast<int32_t*>(s.memory(selected_counts_));
  s.device().run(SelectRowsOp{indexer, s.batch(), rows, counts});
  return {s.compressed(0), ratio, rows, counts, indexer.top};
}

// MoE.

void Layers::feed_forward(Step& s, Activations h, const FeedForwardWeights& w) const {
  const Activations hidden = s.new_activations(w.shared_gate_up->loaded->rows());
  s.device().run(GatedGemmOp{h, *w.shared_gate_up->loaded, hidden});
  const Tensor result = s.project(hidden, *w.shared_down, s.carried(branch_));
  run_moe(s, already_normed(h), w.routed, result, Write::kAdd);
}

}  // namespace tessera::deepseek4
