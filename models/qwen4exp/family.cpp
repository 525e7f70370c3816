// Qwen3.8-Flash-Next: the layers of layers.h. One of them begins by adding n-grams to the streams:
//
//   e = the token's rows of the n-gram table;  X += ngrams(Wkey e, Wvalue e)
#include <algorithm>

#include "kernels/hyper_connections/ngram_history.h"
#include "kernels/linear_attention/delta_head.h"
#include "models/family.h"
#include "models/qwen4exp/layers.h"
#include "models/qwen4exp/mtp.h"
#include "models/qwen4exp/ngrams.h"

namespace tessera::qwen35 {
namespace {

struct NgramWeights {
  const HostTable* table = nullptr;
  const MatrixWeight* key_value = nullptr;
  NormWeight key_norm, query_norm, convolution_norm;
  const VectorWeight* kernel = nullptr;
};

struct Layer {
  StreamLayer weights;
  std::optional<NgramWeights> ngrams;
};

class FlashNext final : public Family {
 public:
  FlashNext(const Settings& settings, WeightSet& weights)
      : config_(read_config(settings, weights, Variant::kFlashNext)),
        shape_(describe("qwen4exp", config_)),
        stream_layers_(config_, shape_) {
    Reader read(settings, config_, weights);
    shape_.vocab = read.vocab();
    embedding_ = read.embedding();
    for (int index = 0; index < config_.layers(); ++index) {
      read.begin_layer(index);
      Layer& w = layers_.emplace_back(Layer{stream_layers_.add_layer(read, weights)});
      if (std::ranges::count(config_.ngrams.layers, index) > 0)
        w.ngrams = read_ngrams(settings, read, weights);
    }
    head_mixer_ = stream_layers_.read_mixer(read, weights,
                                            read.global("output_hc", "hyper_connection_mixer"), 0);
    output_ = read.output(*embedding_);
  }

  const ModelShape& shape() const override { return shape_; }

  // The first layer initialises the residual streams from the embedding, in their branch.
  Tensor embed(Step& s) const override {
    const Tensor embedded = s.embed(*embedding_);  // With any images.
    const Tensor x{embedded.data, embedded.rows, all_streams()};
    s.device().run(CopyColumnsOp{
        columns(embedded, 0, embedded.cols), {}, stream_layers_.streams(s, x).branch});
    return x;
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    const auto& [weights, ngrams] = layers_[index];
    if (ngrams) add_ngrams(s, stream_layers_.streams(s, x, index == 0), *ngrams);
    return stream_layers_.run(s, weights, x, index == 0 && !ngrams,
                              index + 1 == shape_.layer_count() ? &head_mixer_ : nullptr);
  }

  Tensor logits(Step& s, Tensor x) const override { return s.logits(s.rms_norm(x, {}), *output_); }

  std::unique_ptr<Family> read_mtp_head(const Settings& settings,
                                        WeightSet& weights) const override {
    return read_stream_mtp(settings, weights, {config_, shape_, {embedding_, output_}});
  }

 private:
  int all_streams() const { return kStreams * config_.hidden_size; }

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
            weights.learned(read.read_convolution(read.weight("ple_conv1d", "ple.conv1d"),
                                                  all_streams(), config_.ngrams.taps))};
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
    s.device().run(NgramOp{x, layer, s.batch(), stream_layers_.workspace(s)});
  }

  Config config_;
  ModelShape shape_;
  StreamLayers stream_layers_;

  const MatrixWeight* embedding_ = nullptr;
  std::vector<Layer> layers_;
  MixerWeights head_mixer_;
  const MatrixWeight* output_ = nullptr;
};

}  // namespace
}  // namespace tessera::qwen35

std::unique_ptr<tessera::Family> tessera::read_qwen4exp(const Settings& settings,
                                                        WeightSet& weights) {
  return std::make_unique<qwen35::FlashNext>(settings, weights);
}
