// DeepSeek-V4. Hyper-connections mix four residual streams into each sublayer's input h, and add
// its result to them, as kernels/hyper_connections/ops.h describes. With N for RMSNorm, and N0 for
// that without weights:
//
//   attention   c = N(Wqa h);  q = rope(N0(Wqb c)) for each head;  row = rope(N(Wkv h))
//               o = inverse rope(softmax(q . rows / sqrt(d), sink) rows);  result = Wob Woa o
//   MoE         result = shared(h) + the sum of weight_e * expert_e(h) over the top k
//
// The rows are both keys and values: those of the window, and one compressed row for each block of
// 4 or 128 tokens. Among blocks of 4, an indexer chooses. Woa is block-diagonal.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/speculative/draft_log.h"
#include "models/deepseek4/weights.h"
#include "models/family.h"
#include "models/step/step.h"

namespace tessera::deepseek4 {
namespace {

class DeepSeek4 final : public Family {
 public:
  DeepSeek4(const Settings& settings, WeightSet& weights)
      : config_(read_config(settings, weights)),
        weights_(read_weights(config_, weights)),
        shape_(describe(config_, weights_)) {}

  const ModelShape& shape() const override { return shape_; }

  // The first layer's mix() initialises the residual streams from the embedding, in `branch_`.
  Tensor embed(Step& s) const override {
    s.embed(*weights_.embedding, 1, s.carried(branch_));
    fill_rope_table(s, weights_.plain_frequencies, plain_cos_sin_);
    fill_rope_table(s, weights_.compressed_frequencies, compressed_cos_sin_);
    return s.new_residual(kStreams * config_.hidden_size);
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const Layer& w = weights_.layers[index];
    const Tensor in = s.project(mix(s, x, w.attention_mixer, index == 0), *w.attention.in);
    const Activations latent = cache_keys(s, in, w.attention);
    if (!s.output_is_needed()) return x;
    const Activations heads = attend(s, in, latent, w.attention);
    s.project(s.project(heads, *w.attention.grouped_out), *w.attention.out, s.carried(branch_));

    x = s.needed_rows(x);
    feed_forward(s, mix(s, x, w.ffn_mixer), w.ffn);
    return index + 1 < shape_.layer_count() ? x : merge(s, x, weights_.head_mixer);
  }

  Tensor logits(Step& s, Tensor x) const override {
    return s.logits(s.rms_norm(x, weights_.head_mixer.norm), *weights_.output);
  }

 private:
  static ModelShape describe(const Config& config, const Weights& weights) {
    ModelShape shape{
        .family = "deepseek4",
        .vocab = weights.vocab,
        .context = config.context,
        .hidden_size = config.hidden_size,
        .attention = {config.heads},
        .residual_width = kStreams * config.hidden_size,
        .projection_width = config.query_width() + config.index_heads * kIndexHeadSize,
        .branch_width = config.low_rank_width(),
        .activation_width = std::max({config.hidden_size, config.latent_width, config.query_width(),
                                      config.shared_hidden, config.low_rank_width(),
                                      config.index_heads * kIndexHeadSize})};
    for (const Layer& w : weights.layers) {
      shape.branch_width = std::max(shape.branch_width, w.attention.in_width);
      LayerShape& layer =
          shape.layers.emplace_back(LayerShape{.values_are_keys = true,
                                               .state_bytes = w.attention.state_bytes,
                                               .log_bytes = w.attention.state_bytes});
      for (const CompressorWeights& compressor : w.attention.compressors)
        layer.compressed.push_back({compressor.shape.ratio, compressor.shape.width});
    }
    return shape;
  }

  // Hyper-connections.

  Mixer on_device(const MixerWeights& w) const {
    return {.projection = address_of(w.projection),
            .base = address_of(w.base),
            .scale = address_of(w.scale),
            .norm_eps = config_.eps,
            .eps = config_.gate_eps,
            .iterations = config_.sinkhorn_iterations};
  }

  Activations mix(Step& s, Tensor x, const MixerWeights& w, bool fresh = false) const {
    const HyperConnections streams{x, s.carried(gates_), s.carried(branch_), fresh};
    const Activations h = s.new_activations(config_.hidden_size);
    s.device().run(HcMixOp{streams, on_device(w), w.norm.on_device(), h});
    return h;
  }

  Tensor merge(Step& s, Tensor x, const MixerWeights& w) const {
    const HyperConnections streams{x, s.carried(gates_), s.carried(branch_)};
    const Tensor out = s.new_residual(config_.hidden_size);
    s.device().run(HcMergeOp{streams, on_device(w), out});
    return out;
  }

  // Attention.

  static void fill_rope_table(Step& s, const VectorWeight* frequencies, Carried cos_sin) {
    s.device().run(RopeTableOp{address_of(frequencies), s.batch(), s.carried(cos_sin)});
  }

  const float* cos_sin(const Step& s, const AttentionWeights& w) const {
    return s.carried(w.compressors.empty() ? plain_cos_sin_ : compressed_cos_sin_).data;
  }

  static Compression compression(const Step& s, Tensor in, const AttentionWeights& w, int index) {
    const CompressorWeights& own = w.compressors[index];
    // A draft's log is a snapshot of the state.
    const StateLayer state =
        state_from(s.state(), own.state_offset, own.state_offset, w.state_bytes);
    Compression work{own.shape, own.values.of(in), own.gates.of(in), state, s.compressed(index)};
    work.compressor.bias = address_of(own.bias);
    work.compressor.norm = own.norm.on_device();
    work.compressor.frequencies = address_of(w.frequencies);
    return work;
  }

  // Writes all of the layer's KV cache and state, and returns the query latent c.
  Activations cache_keys(Step& s, Tensor in, const AttentionWeights& w) const {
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

  Activations attend(Step& s, Tensor in, Activations latent, const AttentionWeights& w) const {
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
  SelectedKeys select(Step& s, Tensor in, Activations queries, const AttentionWeights& w) const {
    if (w.compressors.empty()) return {};
    const int ratio = w.compressors.front().shape.ratio;
    if (w.index_heads.count == 0) return {s.compressed(0), ratio};
    const Indexer indexer{queries, w.index_weights.of(in), s.compressed(1), ratio,
                          config_.index_top};
    auto* rows = static_cast<int32_t*>(s.memory(selected_rows_));
    auto* counts = static_cast<int32_t*>(s.memory(selected_counts_));
    s.device().run(SelectRowsOp{indexer, s.batch(), rows, counts});
    return {s.compressed(0), ratio, rows, counts, indexer.top};
  }

  // MoE.

  void feed_forward(Step& s, Activations h, const FeedForwardWeights& w) const {
    const Activations hidden = s.new_activations(config_.shared_hidden);
    s.device().run(GatedGemmOp{h, *w.shared_gate_up->loaded, hidden});
    const Tensor result = s.project(hidden, *w.shared_down, s.carried(branch_));
    run_moe(s, already_normed(h), w.routed, result, Write::kAdd);
  }

  Config config_;
  Weights weights_;
  ModelShape shape_;

  // With the residual streams, these are all that one layer passes to the next.
  Carried branch_ = shape_.add_carried(config_.hidden_size);
  Carried gates_ = shape_.add_carried(kGates);
  Carried plain_cos_sin_ = shape_.add_carried(kRopeColumns);
  Carried compressed_cos_sin_ = shape_.add_carried(kRopeColumns);

  WorkspaceId selected_rows_ = shape_.add_tensor_workspace(config_.index_top);
  WorkspaceId selected_counts_ = shape_.add_tensor_workspace(1);
};

}  // namespace
}  // namespace tessera::deepseek4

std::unique_ptr<tessera::Family> tessera::read_deepseek4(const Settings& settings,
                                                         WeightSet& weights) {
  return std::make_unique<deepseek4::DeepSeek4>(settings, weights);
}
