#include "models/qwen35/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "kernels/hyper_connections/gated_ops.h"
#include "models/family.h"
#include "models/layers/moe.h"
#include "weights/file.h"

namespace tessera::qwen35 {
namespace {

// Limits that keep every product of sizes within an int.
constexpr int kMaxLayers = 1024;
constexpr int kMaxHeads = 1024;
constexpr int kMaxColumns = 1 << 20;

constexpr int kPublishedRatio = 4;
constexpr double kRotatedShare = 0.25;

// transformers has had both of the last two names for Flash-Next's attention.
constexpr std::string_view kLayerTypes[] = {"linear_attention", "full_attention",
                                            "indexed_attention", "qwen_sparse_attention"};

bool is_gguf(const Settings& settings) { return settings.format() == FileFormat::kGguf; }

int size_up_to(const Settings& settings, const Name& key, int most,
               std::optional<int> otherwise = {}) {
  const int value = settings.size(key, otherwise);
  if (value > most) settings.reject(key, fmt::format("is {}, and can be at most {}", value, most));
  return value;
}

void require_size(const Settings& settings, const Name& key, int only) {
  if (const int value = settings.size(key, only); value != only)
    settings.reject(key, fmt::format("is {}, and only {} is supported", value, only));
}

std::vector<bool> read_recurrent(const Settings& settings, int layers) {
  const Name key{"attention.recurrent_layers", "layer_types"};
  std::vector<bool> recurrent;
  if (!settings.has(key)) {
    const int interval = settings.size({"full_attention_interval", "full_attention_interval"}, 4);
    for (int layer = 1; layer <= layers; ++layer) recurrent.push_back(layer % interval != 0);
  } else if (is_gguf(settings)) {
    for (const int64_t flag : settings.integers(key)) recurrent.push_back(flag != 0);
  } else {
    for (const std::string& type : settings.texts(key)) {
      if (std::ranges::count(kLayerTypes, type) == 0)
        settings.reject(key, fmt::format("has {}, which is not supported", quote(type)));
      recurrent.push_back(type == "linear_attention");
    }
  }
  if (std::ssize(recurrent) < layers)
    settings.reject(key, fmt::format("covers {} of the {} layers", recurrent.size(), layers));
  recurrent.resize(layers);
  return recurrent;
}

// The activation of DeltaNet's output gate. No GGUF key records it.
DeltaNet::Gate read_delta_gate(const Settings& settings, Variant variant) {
  const Name activation{"", "hidden_act"};
  if (const std::string name = settings.text(activation, "silu"); name != "silu" && name != "swish")
    settings.reject(activation, fmt::format("is {}, and only silu is supported", quote(name)));
  const Name key{"", "output_gate_type"};
  const std::string name =
      settings.text(key, is_gguf(settings) && variant == Variant::kFlashNext ? "sigmoid" : "silu");
  if (name != "sigmoid" && name != "silu" && name != "swish")
    settings.reject(key, fmt::format("is {}, not sigmoid or silu", quote(name)));
  return name == "sigmoid" ? DeltaNet::Gate::kSigmoid : DeltaNet::Gate::kSilu;
}

DeltaNet read_delta(const Settings& settings, Variant variant) {
  require_size(settings, {"ssm.conv_kernel", "linear_conv_kernel_dim"}, kDeltaTaps);
  require_size(settings, {"ssm.state_size", "linear_key_head_dim"}, kDeltaHeadSize);
  require_size(settings, {"", "linear_value_head_dim"}, kDeltaHeadSize);
  const Name key_heads{"ssm.group_count", "linear_num_key_heads"};
  const DeltaShape shape{
      settings.size(key_heads),
      size_up_to(settings, {"ssm.time_step_rank", "linear_num_value_heads"}, kMaxHeads)};
  if (shape.value_heads % shape.key_heads != 0)
    settings.reject(key_heads,
                    fmt::format("does not divide the {} value heads", shape.value_heads));
  require_size(settings, {"ssm.inner_size", ""}, shape.value_width());
  const bool tiled =
      settings.flag({"ssm.v_head_reordered", ""}, is_gguf(settings) && variant != Variant::kNext);
  return {.shape = shape,
          .heads = tiled ? DeltaNet::Heads::kTiled : DeltaNet::Heads::kGrouped,
          .gate = read_delta_gate(settings, variant)};
}

// GGUF may list a head count for each layer, with 0 for the DeltaNet layers.
HeadShape read_heads(const Settings& model, const std::vector<bool>& recurrent) {
  const auto first = std::find(recurrent.begin(), recurrent.end(), false) - recurrent.begin();
  const Settings settings = model.of_layer(static_cast<int>(first % std::ssize(recurrent)));
  const Name kv_heads{"attention.head_count_kv", "num_key_value_heads"};
  const Name key_size{"attention.key_length", "head_dim"};
  const HeadShape shape{.heads = settings.size({"attention.head_count", "num_attention_heads"}),
                        .kv_heads = settings.size(kv_heads),
                        .size = settings.size(key_size, 256)};
  check_heads(settings, shape, kv_heads, key_size, {"attention.value_length", ""});
  return shape;
}

// Early GGUF files have an indexer, but give every layer the ratio 0.
int read_ratio(const Settings& settings) {
  const Name key{"attention.compress_ratios", "indexer_compress_ratio"};
  if (!settings.has(key)) return kPublishedRatio;
  std::vector<int> ratios =
      is_gguf(settings) ? settings.counts(key) : std::vector{settings.size(key)};
  std::erase(ratios, 0);
  if (ratios.empty()) return kPublishedRatio;
  const auto [least, most] = std::ranges::minmax(ratios);
  if (least != most || most > kPageTokens || !std::has_single_bit(static_cast<unsigned>(most)))
    settings.reject(key, fmt::format("must be one power of two, up to {}", kPageTokens));
  return most;
}

BlockIndexer read_indexer(const Settings& settings, const Config& config) {
  require_size(settings, {"", "indexer_kv_heads"}, 1);
  const Name size{"attention.indexer.key_length", "indexer_head_dim"};
  const Name budget{"attention.indexer.top_k", "indexer_budget"};  // In tokens.
  const int ratio = read_ratio(settings);
  const int tokens = size_up_to(settings, budget, kMaxColumns);
  if (tokens % ratio != 0)
    settings.reject(budget, fmt::format("is {}, and not whole blocks of {}", tokens, ratio));
  const BlockIndexer indexer{
      .heads = size_up_to(settings, {"attention.indexer.head_count", "indexer_n_heads"}, kMaxHeads),
      .size = size_up_to(settings, size, kPooledKeySize),
      .ratio = ratio,
      .top = tokens / ratio,
      .rotated = config.rotated(),
      .rope_gain = config.rope.gain};
  if (indexer.size < indexer.rotated)
    settings.reject(size, fmt::format("is less than RoPE's {} columns", indexer.rotated));
  return indexer;
}

std::vector<int> read_ngram_layers(const Settings& settings, const std::vector<bool>& recurrent) {
  const Name key{"ple.layers", "ple_layer_ids"};
  if (!settings.has(key)) return {};
  std::vector<int> layers = settings.counts(key);
  if (is_gguf(settings) && layers.size() > 1)
    settings.reject(key, "lists several layers, but a GGUF file has one table");
  for (int& layer : layers) {
    const int written = is_gguf(settings) ? layer : layer--;  // config.json counts from 1.
    if (layer < 0 || layer >= std::ssize(recurrent) || !recurrent[layer])
      settings.reject(key, fmt::format("has {}, which is not a delta net's layer", written));
  }
  return layers;
}

NgramConfig read_ngrams(const Settings& settings, const Config& config) {
  NgramConfig ngrams{.layers = read_ngram_layers(settings, config.recurrent)};
  if (ngrams.layers.empty()) return ngrams;
  const Name longest{"ple.ngram_size", "ngram_size"};
  ngrams.longest = size_up_to(settings, longest, kMaxNgramHistory, 3);
  if (ngrams.longest < 2) settings.reject(longest, "must be at least 2");
  ngrams.heads_each =
      size_up_to(settings, {"ple.heads_per_ngram", "heads_per_ngram"}, kMaxHeads, 8);
  ngrams.taps = size_up_to(settings, {"ple.conv_kernel", "ple_conv_kernel_size"},
                           kMaxNgramHistory / ngrams.longest + 1, 4);
  // The size of one head in GGUF, and of all in config.json.
  const Name embed_size{"embedding_length_per_layer_input", "ple_embed_dim"};
  ngrams.head_size =
      is_gguf(settings)
          ? size_up_to(settings, embed_size, kMaxColumns / ngrams.heads())
          : size_up_to(settings, embed_size, kMaxColumns, config.hidden_size) / ngrams.heads();
  const Name boundary{"ple.eos_token_id", "eos_token_id"};
  if (!settings.has(boundary)) settings.reject(boundary, "is missing");
  ngrams.boundary = settings.of_layer(0).count(boundary, 0);  // The first, if there are several.
  return ngrams;
}

void read_flash_next(const Settings& settings, Config& config) {
  require_size(settings, {"hyper_connection.count", "hc_count"}, kStreams);
  if (config.hidden_size % 4 != 0)
    settings.reject({"embedding_length", "hidden_size"}, "must be a multiple of 4");
  config.mixer_rank =
      size_up_to(settings, {"hyper_connection.low_rank", "hc_lowrank"}, kMaxColumns, 320);
  config.renormalise = settings.flag({"expert_weights_norm", "norm_topk_prob"}, true);
  config.indexer = read_indexer(settings, config);
  config.ngrams = read_ngrams(settings, config);
}

void take_shard(const Shard& shard, Config& config) {
  const DeltaShape whole = config.stored_delta = config.delta.shape;
  const int run = config.delta.heads == DeltaNet::Heads::kTiled ? 1 : whole.group();
  config.key_heads = shard.part(whole.key_heads, run * kDeltaHeadSize, "recurrent key heads");
  config.delta.shape = {config.key_heads.count, config.key_heads.count * whole.group()};
  config.head_shard = shard.heads(config.heads);
}

}  // namespace

Config read_config(const Settings& settings, const WeightSet& weights, Variant variant) {
  Config config{
      .hidden_size = size_up_to(settings, {"embedding_length", "hidden_size"}, kMaxColumns),
      .eps = static_cast<float>(
          settings.positive({"attention.layer_norm_rms_epsilon", "rms_norm_eps"})),
      .stored_layers = size_up_to(settings, {"block_count", "num_hidden_layers"}, kMaxLayers),
      .delta = read_delta(settings, variant)};
  config.recurrent =
      read_recurrent(settings, count_own_layers(settings, weights, config.stored_layers));
  config.heads = read_heads(settings, config.recurrent);
  config.rope = read_partial_rope(settings, config.heads.size, kRotatedShare);
  config.rope.sections = read_rope_sections(settings, {11, 10});
  if (variant == Variant::kDense) {
    config.intermediate_size = settings.size({"feed_forward_length", "intermediate_size"});
  } else {
    config.experts = read_expert_shape(settings, config.hidden_size);
    config.intermediate_size =
        settings.size({"expert_shared_feed_forward_length", "shared_expert_intermediate_size"});
  }
  if (variant == Variant::kNext)
    config.renormalise = settings.flag({"expert_weights_norm", "norm_topk_prob"}, true);
  if (variant == Variant::kFlashNext) read_flash_next(settings, config);
  take_shard(weights.shard(), config);
  return config;
}

}  // namespace tessera::qwen35
