#include "models/vision/reader.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

namespace tessera::vision {
namespace {

using nlohmann::json;

// Far past any model's, so that a damaged file cannot ask for absurd amounts of memory.
constexpr int kMaxImageTokens = 16384;
constexpr int kMaxPatchSize = 64;
constexpr int kMaxMerge = 16;
constexpr int kMaxLayers = 1024;
constexpr int kMaxWidth = 1 << 15;

// Newer folders keep the image processor's settings within the processor's.
json read_processor(const ModelFiles& files) {
  json found = json::object();
  for (const std::string key : {"image_mean", "image_std"})
    if (const auto value = files.metadata().find("clip.vision." + key);
        value != files.metadata().end())
      found[key] = *value;
  if (const json own = files.side_json("preprocessor_config.json"); own.is_object())
    found.update(own);
  if (json all = files.side_json("processor_config.json"); all["image_processor"].is_object())
    found.update(all["image_processor"]);
  return found;
}

int bounded(const Settings& settings, const Name& key, int otherwise, int most) {
  const int value = settings.size(key, otherwise);
  if (value > most) settings.reject(key, fmt::format("must be at most {}", most));
  return value;
}

}  // namespace

Name layer_prefix(const std::string& layers, int layer) {
  return Name{"v.blk.", layers} + fmt::format("{}.", layer);
}

std::optional<std::string> find_prefix(const ModelFiles& files, std::string_view ending) {
  for (const StoredTensor& tensor : files.tensors())
    if (tensor.name.ends_with(ending))
      return tensor.name.substr(0, tensor.name.size() - ending.size());
  return std::nullopt;
}

Reader::Reader(const ModelFiles& vision, const ModelFiles& text_files, std::string own_root,
               ImageTokenLimits token_limits)
    : settings(vision),
      text(text_files),
      root(std::move(own_root)),
      limits(token_limits),
      owned(std::make_shared<TowerWeights>(TowerWeights{WeightSet(vision)})),
      weights(owned->set),
      processor_(std::make_shared<const json>(read_processor(vision))) {
  if (limits.max > 0 && limits.min > limits.max)
    throw std::runtime_error("--image-min-tokens is more than --image-max-tokens");
  const Name width{"vision.projection_dim", "vision_config.out_hidden_size"};
  if (const int own = settings.size(width, text_hidden_size()); own != text_hidden_size())
    refuse(vision.path(), "this projector is for a model of hidden size {}, and that of {} is {}",
           own, text.path().string(), text_hidden_size());
}

TowerSizes Reader::sizes(TowerSizes defaults) const {
  const auto either = [&](const char* gguf, const char* key, const char* qwens_key) {
    const Name qwens = Name{"vision.", "vision_config."} + Name{gguf, qwens_key};
    return settings.has(qwens) ? qwens : Name{qwens.gguf, std::string("vision_config.") + key};
  };
  return {bounded(settings, {"vision.embedding_length", "vision_config.hidden_size"},
                  defaults.hidden, kMaxWidth),
          bounded(settings, {"vision.feed_forward_length", "vision_config.intermediate_size"},
                  defaults.intermediate, kMaxWidth),
          bounded(settings, either("block_count", "num_hidden_layers", "depth"), defaults.layers,
                  kMaxLayers),
          settings.size(either("attention.head_count", "num_attention_heads", "num_heads"),
                        defaults.heads)};
}

Encoder Reader::encoder(const TowerSizes& sizes, const char* activation_key) const {
  const int head_size = sizes.hidden / sizes.heads;
  if (sizes.hidden % sizes.heads != 0 || head_size % 8 != 0 ||
      head_size > padded_head_size(head_size))
    refuse(settings.path(), "a vision encoder of width {} cannot have {} heads", sizes.hidden,
           sizes.heads);
  const Name key{"", std::string("vision_config.") + activation_key};
  if (settings.text(key, "gelu_pytorch_tanh") != "gelu_pytorch_tanh")
    settings.reject(key, "must be gelu_pytorch_tanh");
  return {.heads = sizes.heads, .head_size = head_size, .nonlinearity = Nonlinearity::kGeluTanh};
}

Patching Reader::patching(const Name& merge_key, Patching defaults) const {
  const Name size{"vision.patch_size", "vision_config.patch_size"};
  return {bounded(settings, size, defaults.size, kMaxPatchSize),
          bounded(settings, merge_key, defaults.merge, kMaxMerge)};
}

float Reader::eps(const char* key) const {
  const Name name{"vision.attention.layer_norm_epsilon", std::string("vision_config.") + key};
  return static_cast<float>(settings.positive(name, 1e-6));
}

const VectorWeight* Reader::rope_frequencies(const Encoder& encoder, double theta) {
  theta = settings.positive({"", "vision_config.rope_parameters.rope_theta"}, theta);
  std::vector<float> frequencies(encoder.head_size / 4);
  for (int i = 0; i < std::ssize(frequencies); ++i)
    frequencies[i] = static_cast<float>(std::pow(theta, -4.0 * i / encoder.head_size));
  return weights.constant(std::move(frequencies));
}

int Reader::max_tokens(int otherwise) const {
  const int most = limits.max > 0 ? limits.max : std::max(otherwise, limits.min);
  if (most > kMaxImageTokens)
    throw std::runtime_error(
        fmt::format("an image can have at most {} tokens, not {}: see --image-max-tokens",
                    kMaxImageTokens, most));
  return most;
}

const json* Reader::processor_value(const std::string& pointer) const {
  const json::json_pointer path("/" + pointer);
  return processor_->contains(path) && !processor_->at(path).is_null() ? &processor_->at(path)
                                                                       : nullptr;
}

int Reader::processor_size(const char* pointer, int otherwise) const {
  const json* value = processor_value(pointer);
  if (value == nullptr) return otherwise;
  if (!value->is_number_integer() || *value < 1 || *value > INT32_MAX)
    refuse(settings.path(), "the image processor's {} must be a positive whole number", pointer);
  return value->get<int>();
}

bool Reader::processor_flag(const char* key, bool otherwise) const {
  const json* value = processor_value(key);
  if (value != nullptr && !value->is_boolean())
    refuse(settings.path(), "the image processor's {} must be true or false", key);
  return value == nullptr ? otherwise : value->get<bool>();
}

ResizeFilter Reader::filter(ResizeFilter otherwise) const {
  const int id = processor_size("resample", static_cast<int>(otherwise));
  if (id > static_cast<int>(ResizeFilter::kBicubic))
    refuse(settings.path(), "the image processor's resample must be 1, 2 or 3");
  return static_cast<ResizeFilter>(id);
}

std::vector<float> Reader::per_channel(const char* key, float otherwise) const {
  const json* value = processor_value(key);
  const json list = value == nullptr     ? json(kChannels, json(otherwise))
                    : value->is_number() ? json(kChannels, *value)
                                         : *value;
  if (!list.is_array() || list.size() != kChannels || !std::ranges::all_of(list, &json::is_number))
    refuse(settings.path(), "the image processor's {} must be three numbers", key);
  return list.get<std::vector<float>>();
}

// A vision transformer's activations have outliers that int8 cannot hold, so all are `precise`.
const MatrixWeight* Reader::matrix(int inputs, const Part& part) {
  return weights.precise_matrix(inputs, {part});
}

const MatrixWeight* Reader::matrix(int inputs, std::vector<float> values) {
  const std::vector<float>& kept = owned->rearranged.emplace_back(std::move(values));
  return weights.precise_stack({{TensorType::F32, static_cast<int>(kept.size() / inputs), inputs,
                                 reinterpret_cast<const uint8_t*>(kept.data())}});
}

Linear Reader::linear(int inputs, const std::vector<Part>& modules) {
  std::vector<Part> matrices, biases;
  for (const auto& [module, outputs] : modules) {
    matrices.push_back({module + ".weight", outputs});
    biases.push_back({module + ".bias", outputs});
  }
  return {weights.precise_matrix(inputs, matrices), weights.vector(biases)};
}

LayerNormWeight Reader::layer_norm(const Name& module, int size, float eps) {
  return {weights.vector({{module + ".weight", size}}), weights.vector({{module + ".bias", size}}),
          eps};
}

// In a folder it has no dimensions, which WeightSet does not read.
float Reader::scalar(const Name& name) {
  if (!weights.shape_of(name).empty()) return weights.read_vector({name, 1}).front();
  const StoredTensor& tensor = *settings.files().find(name.in(settings.format()));
  if (tensor.data == nullptr) throw NotDownloaded();
  float value = 0;
  decode_row({tensor.type, 1, 1, tensor.data}, 0, &value);
  weights.skip(name);
  return value;
}

std::vector<float> Reader::as_cut(std::span<const float> rows, Patching patching,
                                  ChannelOrder order) {
  const size_t values = patching.values(), width = patching.width(), area = values / kChannels;
  std::vector<float> out(rows.size() / values * width);
  for (size_t row = 0; row < rows.size() / values; ++row)
    for (size_t i = 0; i < values; ++i) {
      const size_t stored = order == ChannelOrder::kLast ? i : i % kChannels * area + i / kChannels;
      out[row * width + i] = rows[row * values + stored];
    }
  return out;
}

void Reader::refuse_leftovers(const std::vector<std::string>& prefixes) {
  for (const char* audio : {"a.", "mm.a."}) weights.skip_all({audio, ""});
  for (const StoredTensor& tensor : settings.files().tensors()) {
    const auto begins = [&](const std::string& prefix) { return tensor.name.starts_with(prefix); };
    if (std::ranges::none_of(prefixes, begins)) weights.skip({"", tensor.name});
  }
  weights.refuse_leftovers();
}

}  // namespace tessera::vision
