#include "models/layers/decoder.h"

#include <fmt/format.h>

#include "models/step/step.h"
#include "weights/file.h"

namespace tessera {

Tensor Decoder::embed(Step& s) const { return s.embed(*embedding_, embedding_scale_); }

Tensor Decoder::logits(Step& s, Tensor x) const {
  return s.logits(s.rms_norm(x, output_norm_), *output_);
}

void Decoder::read_embedding(WeightSet& weights, std::string name, float scale) {
  embedding_name_ = {"token_embd.weight", std::move(name)};
  embedding_scale_ = scale;
  shape_.vocab = weights.rows_of(embedding_name_);
  embedding_ = weights.token_matrix(shape_.hidden_size, {embedding_name_, shape_.vocab});
}

void Decoder::read_head(const Settings& settings, WeightSet& weights, NormWeight norm,
                        bool tied_by_default) {
  output_norm_ = norm;
  output_ = read_output(settings, weights, embedding_name_, *embedding_, tied_by_default);
}

Name layer_prefix(const std::string& root, int index) {
  return {fmt::format("blk.{}", index), fmt::format("{}layers.{}", root, index)};
}

Name within(const Name& prefix, const std::string& gguf, const std::string& safetensors) {
  return {prefix.gguf + (gguf.empty() ? "" : ".") + gguf, prefix.safetensors + "." + safetensors};
}

NormReader norm_reader(const Settings& settings, WeightSet& weights, const char* eps_key) {
  return {weights,
          static_cast<float>(settings.positive({"attention.layer_norm_rms_epsilon", eps_key}))};
}

std::vector<float> read_taps(WeightSet& weights, const Name& name, int columns, int taps) {
  return weights.shape_of(name).size() == 2 ? weights.read_array(name, {columns, taps})
                                            : weights.read_array(name, {columns, 1, taps});
}

void require_size(const Settings& settings, const Name& key, int size) {
  if (settings.size(key) != size)
    settings.reject(key, fmt::format("is not {}, which alone is supported", size));
}

std::optional<bool> has_window(const Settings& settings, int layer) {
  const Name types{"", "layer_types"};
  if (!settings.has(types)) return std::nullopt;
  const std::string type = settings.of_layer(layer).text(types, "");
  if (type != "full_attention" && type != "sliding_attention")
    settings.reject(types, fmt::format("has {}, which is not supported", quote(type)));
  return type == "sliding_attention";
}

HeadShape read_hybrid_heads(const Settings& settings) {
  if (settings.format() != FileFormat::kGguf) return read_heads(settings, {});
  const Name key{"attention.head_count_kv", ""};
  for (int layer = 0; layer < settings.size({"block_count", ""}); ++layer)
    if (settings.of_layer(layer).count(key, 1) > 0) return read_heads(settings.of_layer(layer), {});
  settings.reject(key, "gives no layer attention, which is not supported");
}

void skip_mtp_layer(const Settings& settings, WeightSet& weights, int layers) {
  if (settings.count({"nextn_predict_layers", "num_nextn_predict_layers"}, 0) > 0)
    weights.skip_all({fmt::format("blk.{}.", layers), fmt::format("model.layers.{}.", layers)});
}

}  // namespace tessera
