// Qwen3.8-Flash-Next. Gated hyper-connections mix four residual streams X into each sublayer's
// input, and add its result to them, as kernels/hyper_connections/gated_ops.h describes. The
// sublayers are those of models/qwen35/sublayers.h:
//
//   in one layer, first:  e = the token's rows of the n-gram table;  X += ngrams(Wkey e, Wvalue e)
//   delta_net(mix(X)), or in every fourth layer attention(mix(X)) over the indexer's choice
//   experts(mix(X))
//
// A last mix goes straight into the LM head. There are no other norms.
#include <algorithm>

#include "kernels/hyper_connections/gated_ops.h"
#include "kernels/hyper_connections/ngram_history.h"
#include "kernels/linear_attention/delta_head.h"
#include "models/family.h"
#include "models/qwen35/sublayers.h"
#include "models/qwen4exp/ngrams.h"

namespace tessera::qwen35 {
namespace {

struct MixerWeights {
  NormWeight norm;
  const MatrixWeight* down = nullptr;
  const MatrixWeight* up = nullptr;

  GatedMixer on_device() const { return {norm.on_device(), down->loaded.get(), up->loaded.get()}; }
};

struct NgramWeights {
  const HostTable* table = nullptr;
  const MatrixWeight* key_value = nullptr;
  NormWeight key_norm, query_norm, convolution_norm;
  const VectorWeight* kernel = nullptr;
};

struct Layer {
  std::optional<NgramWeights> ngrams;
  MixerWeights sequence_mixer;
  SequenceWeights sequence;
  MixerWeights ffn_mixer;
  FeedForwardWeights ffn;
};

class FlashNext final : public Family {
 public:
  FlashNext(const Settings& settings, WeightSet& weights)
      : config_(read_config(settings, weights, Variant::kFlashNext)),
        shape_(describe("qwen4exp", config_)),
        sublayers_(config_, shape_) {
    Reader read(settings, config_, weights);
    shape_.vocab = read.vocab();
    shape_.residual_width = all_streams();
    embedding_ = read.embedding();
    for (int index = 0; index < config_.layers(); ++index) {
      read.begin_layer(index);
      Layer& w = layers_.emplace_back(
          Layer{.sequence_mixer =
                    read_mixer(read, weights, read.name("hc_attn", "attn_hyper_connection")),
                .sequence = read.sequence(),
                .ffn_mixer = read_mixer(read, weights, read.name("hc_ffn", "mlp_hyper_connection")),
                .ffn = read.feed_forward()});
      sublayers_.add_layer(w.sequence);
      if (std::ranges::count(config_.ngrams.layers, index) > 0)
        w.ngrams = read_ngrams(settings, read, weights);
    }
    head_mixer_ = read_mixer(read, weights, read.global("output_hc", "hyper_connection_mixer"), 0);
    output_ = read.output(*embedding_);
  }

  const ModelShape& shape() const override { return shape_; }

  // The first layer initialises the residual streams from the embedding, in `branch_`.
  Tensor embed(Step& s) const override {
    s.embed(*embedding_, 1, s.carried(branch_));
    return s.new_residual(all_streams());
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const Layer& w = layers_[index];
    if (w.ngrams) add_ngrams(s, streams(s, x, index == 0), *w.ngrams);
    const Activations h = mix(s, streams(s, x, index == 0 && !w.ngrams), w.sequence_mixer);
    const Tensor in = s.project(h, *w.sequence.in, s.new_projection(w.sequence.in_width));
    const std::optional<Activations> mixed = sublayers_.mix_tokens(s, in, w.sequence);
    if (!mixed) return x;
    s.project(*mixed, *w.sequence.out, s.carried(branch_));

    x = s.needed_rows(x);
    const Normed for_experts = already_normed(mix(s, streams(s, x), w.ffn_mixer));
    sublayers_.experts(s, for_experts, w.ffn, s.carried(branch_), Write::kStore);
    return index + 1 < shape_.layer_count() ? x : merge(s, streams(s, x));
  }

  Tensor logits(Step& s, Tensor x) const override { return s.logits(s.rms_norm(x, {}), *output_); }

 private:
  int all_streams() const { return kStreams * config_.hidden_size; }

  // Hyper-connections.

  MixerWeights read_mixer(Reader& read, WeightSet& weights, const Name& stem,
                          int gates = kStreams) const {
    const auto own = [&](const char* gguf, const char* safetensors) {
      return Name{stem.gguf + "_" + gguf + ".weight",
                  stem.safetensors + "." + safetensors + ".weight"};
    };
    std::vector<Part> down = {{own("down", "input_mix_weight_down"), config_.mixer_rank}};
    if (gates > 0) down.push_back({own("inject", "block_inject_weight"), gates});
    return {
        read.norm(own("norm", "hc_norm"), config_.hidden_size, kStreams),
        weights.resident(weights.stack(read.matrices(all_streams(), down, own("down_inject", "")))),
        weights.resident(weights.matrix(config_.mixer_rank,
                                        {{own("up", "input_mix_weight_up"), all_streams()}}))};
  }

  HyperConnections streams(const Step& s, Tensor x, bool fresh = false) const {
    return {x, s.carried(gates_), s.carried(branch_), fresh};
  }

  Activations mix(Step& s, const HyperConnections& x, const MixerWeights& w) const {
    const Activations h = s.new_activations(config_.hidden_size);
    s.device().run(GatedHcMixOp{x, w.on_device(), s.memory(workspace_), h});
    return h;
  }

  Tensor merge(Step& s, const HyperConnections& x) const {
    const Tensor out = s.new_residual(config_.hidden_size);
    s.device().run(GatedHcMergeOp{x, head_mixer_.on_device(), s.memory(workspace_), out});
    return out;
  }

  // N-gram embeddings. Their state and log lie after those of the layer's DeltaNet.

  NgramLayer ngram_layer() const {
    return {.taps = config_.ngrams.taps, .dilation = config_.ngrams.longest};
  }

  NgramWeights read_ngrams(const Settings& settings, Reader& read, WeightSet& weights) {
    const HostTable* table = read_ngram_table(settings, config_.ngrams, read, weights);
    shape_.host_tables.push_back(table);
    shape_.layers.back().state_bytes += ngram_layer().state_bytes(config_.hidden_size);
    shape_.layers.back().log_bytes += ngram_log_bytes(config_.hidden_size);
    shape_.activation_width = std::max(shape_.activation_width, table->gathered_cols());
    shape_.projection_width =
        std::max(shape_.projection_width, all_streams() + config_.hidden_size);
    const auto norm = [&](const std::string& name) {
      return read.norm(read.weight("ple_" + name, "ple." + name), config_.hidden_size, kStreams);
    };
    return {table,
            weights.matrix(table->gathered_cols(),
                           {{read.weight("ple_key", "ple.key_proj"), all_streams()},
                            {read.weight("ple_value", "ple.value_proj"), config_.hidden_size}}),
            norm("norm_key"),
            norm("norm_query"),
            norm("norm_conv"),
            read.convolution(read.weight("ple_conv1d", "ple.conv1d"), all_streams(),
                             config_.ngrams.taps)};
  }

  void add_ngrams(Step& s, const HyperConnections& x, const NgramWeights& w) const {
    const Tensor key_value = s.project(s.host_rows(*w.table), *w.key_value);
    NgramLayer layer = ngram_layer();
    layer.key = columns(key_value, 0, all_streams());
    layer.value = columns(key_value, all_streams(), config_.hidden_size);
    layer.key_norm = w.key_norm.on_device();
    layer.query_norm = w.query_norm.on_device();
    layer.convolution_norm = w.convolution_norm.on_device();
    layer.kernel = address_of(w.kernel);
    const size_t delta_log = delta_log_bytes(config_.delta.shape);
    layer.state = state_from(s.state(), config_.delta.shape.state_bytes(), delta_log,
                             delta_log + ngram_log_bytes(config_.hidden_size));
    s.device().run(NgramOp{x, layer, s.batch(), s.memory(workspace_)});
  }

  Config config_;
  ModelShape shape_;
  Sublayers sublayers_;

  const MatrixWeight* embedding_ = nullptr;
  std::vector<Layer> layers_;
  MixerWeights head_mixer_;
  const MatrixWeight* output_ = nullptr;

  // With the residual streams, these are all that one layer passes to the next.
  Carried branch_ = shape_.add_carried(config_.hidden_size);
  Carried gates_ = shape_.add_carried(kStreams);

  WorkspaceId workspace_ =
      shape_.add_workspace([hidden_size = config_.hidden_size, rank = config_.mixer_rank](
                               Device& device, BatchLimits most) {
        return device.workspace_bytes(GatedHcWorkspace{most.rows, hidden_size, rank});
      });
};

}  // namespace
}  // namespace tessera::qwen35

std::unique_ptr<tessera::Family> tessera::read_qwen4exp(const Settings& settings,
                                                        WeightSet& weights) {
  return std::make_unique<qwen35::FlashNext>(settings, weights);
}
