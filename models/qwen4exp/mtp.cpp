#include "models/qwen4exp/mtp.h"

#include "models/drafters/stream_input.h"
#include "models/qwen4exp/layers.h"

namespace tessera::qwen35 {
namespace {

Config without_indexer(Config config) {
  config.indexer.reset();
  return config;
}

// Older GGUF files of a head alone give its last mix the names of the model's.
Name head_mixer(const Reader& read, const WeightSet& weights) {
  const Name own = read.mtp_name("hc_head", "hyper_connection_mixer");
  return {weights.has_any({own.gguf, ""}) ? own.gguf : "output_hc", own.safetensors};
}

class StreamMtpHead final : public Family {
 public:
  StreamMtpHead(const Settings& settings, WeightSet& weights, const MtpTarget& target)
      : config_(without_indexer(target.config)),
        shape_(describe("mtp", config_)),
        layers_(config_, shape_) {
    Reader read(settings, config_, weights);
    read.begin_mtp_layer();
    const int width = config_.hidden_size;
    shape_.vocab = target.shape.vocab;
    layer_ = layers_.add_layer(read, weights);
    head_mixer_ = layers_.read_mixer(read, weights, head_mixer(read, weights), 0);
    tables_ = read_mtp_tables(read, weights, target.tables, shape_.vocab);
    const StreamInput::Weights input{
        .embedding = tables_.embedding,
        .embedding_norm = read.norm(read.mtp_weight("enorm", "pre_fc_norm_embedding"), width),
        .hidden_norm = read.norm(read.mtp_weight("hnorm", "pre_fc_norm_hidden"), width, kStreams),
        .join = read.mtp_weight("eh_proj", "eh_proj"),
        .for_embedding = read.mtp_weight("e_proj", "fc_embedding"),
        .for_hidden = read.mtp_weight("h_proj", "fc_hidden"),
        .idle_gates = std::vector<float>(kStreams)};
    input_ = std::make_unique<StreamInput>(settings, weights, input, shape_);
  }

  const ModelShape& shape() const override { return shape_; }

  Tensor embed(Step& s) const override { return input_->run(s, layers_.streams(s, {})); }

  Tensor layer(Step& s, int /*index*/, Tensor x) const override {
    const Tensor merged = layers_.run(s, layer_, x, false, &head_mixer_);
    if (s.output_is_needed()) StreamInput::keep(s, x);
    return merged;
  }

  Tensor logits(Step& s, Tensor x) const override {
    return s.logits(s.rms_norm(x, {}), *tables_.output);
  }

 private:
  Config config_;
  ModelShape shape_;
  StreamLayers layers_;
  StreamLayer layer_;
  MixerWeights head_mixer_;
  TokenTables tables_;
  std::unique_ptr<StreamInput> input_;
};

}  // namespace

std::unique_ptr<Family> read_stream_mtp(const Settings& settings, WeightSet& weights,
                                        const MtpTarget& target) {
  Reader read(settings, target.config, weights);
  read.begin_mtp_layer();
  if (!settings.architecture().starts_with("qwen4") ||
      !weights.has(read.mtp_weight("eh_proj", "fc_hidden")))
    return nullptr;
  check_same_model(settings, target.config);
  return std::make_unique<StreamMtpHead>(settings, weights, target);
}

}  // namespace tessera::qwen35
