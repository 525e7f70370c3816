#include "runtime/load.h"

#include <doctest/doctest.h>

#include "models/layers/rope.h"
#include "runtime/device_runner.h"
#include "runtime/memory/sizing.h"
#include "tests/models/tiny_model.h"

namespace tessera::test {
namespace {

using doctest::Contains;
using nlohmann::json;

constexpr size_t kGiB = size_t{1} << 30;

doctest::String refusal(const TinyModel& model) {
  return refusal_of([&] { summarise_model(model.save()); });
}

doctest::String refusal_with(const char* patch) {
  TinyModel model;
  model.config.merge_patch(json::parse(patch));
  return refusal(model);
}

Rope rope_with(const char* patch, const RopeFlags& flags = {}) {
  TinyModel model;
  model.config.merge_patch(json::parse(patch));
  const ModelFiles files = model.save();
  WeightSet weights(files);
  return read_rope(Settings(files, flags), weights, 64);
}

ModelShape qwen3_8b() {
  return {.vocab = 151936,
          .context = 40960,
          .attention = {{32, 8, 128}},
          .layers = std::vector<LayerShape>(36)};
}

size_t cache_bytes_per_token(const ModelShape& shape, const RunnerOptions& options = {}) {
  return cache_bytes(shape, options.cache_types()).page / kPageTokens;
}

RunnerLimits limits_for(const RunnerOptions& options, bool gpu, size_t free) {
  return fit_pool(wanted_limits(qwen3_8b(), options, gpu), qwen3_8b(), options,
                  {{.device = "card", .gpu = gpu, .free = free, .weights = 5 * kGiB}});
}

TEST_CASE("settings that would be computed wrongly are refused by name") {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"model_type": "gpt2"})", "architecture \"gpt2\" is not supported"},
      {R"({"model_type": null})", "model_type"},
      {R"({"model_type": "qwen2"})", "q_proj.bias\" is missing"},
      {R"({"model_type": "qwen3"})", "q_norm.weight\" is missing"},
      {R"({"hidden_act": "gelu"})", "hidden_act is \"gelu\""},
      {R"({"hidden_size": null})", "config.json: hidden_size is missing"},
      {R"({"hidden_size": "64"})", "hidden_size must be a whole number"},
      {R"({"num_attention_heads": 0})", "num_attention_heads must be"},
      {R"({"num_key_value_heads": 3})", "does not divide"},
      {R"({"num_key_value_heads": [1, 2]})", "differs between layers"},
      {R"({"head_dim": 200000000})", "head_dim cannot be"},
      {R"({"rms_norm_eps": -1})", "rms_norm_eps must be a positive"},
      {R"({"intermediate_size": 128})", "[96, 64], but the model's settings call for [128, 64]"},
      {R"({"num_hidden_layers": 3})", "model.layers.2.self_attn.q_proj.weight\" is missing"},
      {R"({"num_hidden_layers": 1})", "\"model.layers.1."},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"({"rope_parameters": {"partial_rotary_factor": 0.5}})", "partial_rotary_factor"},
      {R"({"rope_scaling": {"type": "dynamic"}})", "rope_scaling.type is \"dynamic\""},
      {R"({"rope_parameters": {"rope_type": "longrope"}})", "longrope"},
      {R"({"rope_parameters": {"full_attention": {"rope_theta": 5}}})", "full_attention"},
      {R"({"rope_scaling": {"rope_type": "llama3"}})", "rope_scaling.factor is missing"},
      {R"({"sliding_window": 8, "layer_types": ["full_attention", "chunked"]})", "chunked"},
  };
  for (const auto& [patch, cause] : cases) CHECK(refusal_with(patch) == Contains(cause));
}

TEST_CASE("a window that never slides is no obstacle") {
  for (const char* patch :
       {R"({"model_type": "mistral"})", R"({"model_type": "mistral", "sliding_window": 1024})",
        R"({"sliding_window": 8, "use_sliding_window": false})",
        R"({"sliding_window": 8, "use_sliding_window": true, "max_window_layers": 2})"})
    CHECK(refusal_with(patch) == "accepted");
}

TEST_CASE("a tensor that the layer would ignore is refused, unless it is derived") {
  TinyModel model;
  model.shapes["model.layers.0.self_attn.rotary_emb.inv_freq"] = {32};
  CHECK(refusal(model) == "accepted");
  model.shapes["model.layers.0.mlp.up_proj.bias"] = {96};
  CHECK(refusal(model) == Contains("up_proj.bias"));
}

TEST_CASE("tied embeddings are counted once, and only if the model says so") {
  TinyModel model;
  const size_t untied = summarise_model(model.save()).weight_bytes;
  model.shapes.erase("lm_head.weight");
  CHECK(refusal(model) == Contains("lm_head.weight\" is missing"));
  model.config["tie_word_embeddings"] = true;
  CHECK(untied - summarise_model(model.save()).weight_bytes ==
        sizeof(float) * TinyModel::kVocab * TinyModel::kWidth);
}

TEST_CASE("a file that changes during loading is refused, unless it is replaced or deleted") {
  namespace fs = std::filesystem;
  const auto refusal_after = [](void (*meddle)(const fs::path&), std::optional<TensorType> type) {
    const TinyModel model;
    const ModelFiles files = model.save();
    meddle(files.path() / "model.safetensors");
    return refusal_of(
        [&] { load_model(files, {.device = "cpu", .threads = 2, .quantise = type}); });
  };
  const Contains modified("model.safetensors: the file was modified while in use");
  for (const auto type : {std::optional<TensorType>(), std::optional(TensorType::Q8_0)}) {
    CHECK(refusal_after(overwrite_in_place, type) == modified);
    CHECK(refusal_after([](const fs::path& path) { fs::resize_file(path, 5000); }, type) ==
          modified);
    CHECK(refusal_after(replace_by_rename, type) == "accepted");
    CHECK(refusal_after([](const fs::path& path) { fs::remove(path); }, type) == "accepted");
  }
}

TEST_CASE("--quantize spares odd widths, keeps the vocabulary at Q8_0, and counts what is left") {
  constexpr int kOdd = 100;
  TinyModel model;
  model.config["intermediate_size"] = kOdd;
  for (auto& [name, shape] : model.shapes) std::ranges::replace(shape, 96, kOdd);
  const ModelFiles files = model.save();
  constexpr size_t kTokenBlocks = 2 * TinyModel::kVocab * TinyModel::kWidth / 32;
  constexpr size_t kLayerBlocks = 2 * (128 + 64 + 64 + 128 + 2 * kOdd) * TinyModel::kWidth / 32;
  const size_t floats =
      summarise_model(files).weight_bytes - sizeof(float) * 32 * (kTokenBlocks + kLayerBlocks);
  for (const TensorType type : {TensorType::Q8_0, TensorType::Q4_0}) {
    const LoadedModel loaded = load_model(files, {.device = "cpu", .threads = 3, .quantise = type});
    const size_t expected = floats + 34 * kTokenBlocks + traits_of(type).block_bytes * kLayerBlocks;
    CHECK(loaded.summary.weight_bytes == expected);
    CHECK(dynamic_cast<const DeviceRunner&>(*loaded.runner).report().memory[0].weights == expected);
  }
}

TEST_CASE("a Q8_0 cache holds more tokens in the same memory, if the heads are whole blocks") {
  const RunnerOptions q8{.key_type = TensorType::Q8_0, .value_type = TensorType::Q8_0};
  CHECK(cache_bytes_per_token(qwen3_8b(), q8) == 144 * 1024 * 17 / 32);
  CHECK(cache_bytes_per_token(qwen3_8b(), {.value_type = TensorType::Q8_0}) ==
        144 * 1024 * 49 / 64);
  CHECK(limits_for(q8, true, 24 * kGiB).pages ==
        doctest::Approx(limits_for({}, true, 24 * kGiB).pages * 32.0 / 17).epsilon(0.001));
  CHECK(refusal_of([&] {
          cache_bytes_per_token({.attention = {{4, 4, 80}}, .layers = {{}}}, q8);
        }) == Contains("multiple of 32, and this model's is 80"));
}

TEST_CASE("both spellings of RoPE's settings mean the same") {
  const Rope older = rope_with(R"({"rope_theta": 1e6, "rope_scaling":
      {"type": "yarn", "factor": 4, "original_max_position_embeddings": 512}})");
  const Rope newer = rope_with(R"({"rope_parameters": {"rope_theta": 1e6,
      "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512}})");
  const Rope mixed = rope_with(R"({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling":
      {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512}})");
  CHECK(older.frequencies == newer.frequencies);
  CHECK(mixed.frequencies == newer.frequencies);
  CHECK(newer.gain == doctest::Approx(1 + 0.1 * std::log(4)));
  CHECK(newer.context == 2048);
}

TEST_CASE("each flag for RoPE replaces one of the model's values") {
  const char* const twice = R"({"rope_scaling":
      {"type": "yarn", "factor": 2, "original_max_position_embeddings": 512}})";
  const Rope wanted = rope_with(R"({"rope_scaling":
      {"type": "yarn", "factor": 4, "original_max_position_embeddings": 512}})");
  for (const Rope& rope : {rope_with("{}", {"yarn", 4, 512}), rope_with(twice, {.factor = 4})}) {
    CHECK(rope.frequencies == wanted.frequencies);
    CHECK(rope.gain == wanted.gain);
    CHECK(rope.context == 2048);
  }

  const Rope plain = rope_with("{}");
  const Rope undone = rope_with(twice, {.type = "none"});
  CHECK(undone.frequencies == plain.frequencies);
  CHECK(undone.gain == 1);
  CHECK(undone.context == 512);

  const Rope linear = rope_with("{}", {.factor = 2});
  CHECK(linear.frequencies[5] == plain.frequencies[5] / 2);
  CHECK(linear.context == 2 * plain.context);
}

TEST_CASE("flags for RoPE that would do nothing, or the wrong thing, are refused") {
  const auto refusal_for = [](const char* patch, const RopeFlags& flags) {
    return refusal_of([&] { rope_with(patch, flags); });
  };
  CHECK(refusal_for("{}", {.type = "yarn"}) == Contains("give --rope-scale"));
  CHECK(refusal_for("{}", {"", 4, 512}) == Contains("needs --rope-scaling yarn"));
  CHECK(refusal_for(R"({"rope_scaling": {"rope_type": "llama3"}})", {"yarn", 4}) ==
        Contains("in its own way"));
}

TEST_CASE("the default KV cache takes most of a GPU, and little of the host") {
  const size_t page_bytes = cache_bytes_per_token(qwen3_8b()) * kPageTokens;
  CHECK(page_bytes == size_t{144} * 1024 * kPageTokens);
  const RunnerLimits gpu = limits_for({}, true, 24 * kGiB);
  CHECK(gpu.pages * page_bytes > 17 * kGiB);
  CHECK(gpu.pages * page_bytes < 18 * kGiB);
  CHECK(gpu.context == 40960);
  CHECK(gpu.step_tokens == 4096);
  CHECK(gpu.busy_step_tokens == 1024);
  const RunnerLimits cpu = limits_for({}, false, 500 * kGiB);
  CHECK(cpu.pages == 4 * kGiB / page_bytes);
  CHECK(cpu.context == cpu.pages * kPageTokens);
  CHECK(cpu.step_tokens == 512);
  CHECK(cpu.busy_step_tokens == 128);
}

TEST_CASE("whatever is asked for, a step holds one token for each slot and respects -ub") {
  for (const int pool : {0, 1, 100, 50000})
    for (const int slots : {0, 1, 200})
      for (const int step : {0, 1, 300, 8192}) {
        const RunnerLimits limits =
            limits_for({.pool_tokens = pool, .slots = slots, .step_tokens = step}, true, 24 * kGiB);
        CHECK(limits.slots <= limits.busy_step_tokens);
        CHECK(limits.busy_step_tokens <= limits.step_tokens);
        CHECK(limits.context <= limits.pages * kPageTokens);
        if (step > 0) CHECK(limits.step_tokens <= std::max({step, slots, kChunkAlignment}));
        CHECK(limits.step_tokens >= kChunkAlignment);
        if (pool > 0) CHECK(limits.context == std::min(pool, 40960));
      }
}

TEST_CASE("what does not fit is refused with the amount that is missing") {
  CHECK(refusal_of([] { limits_for({}, true, 4 * kGiB); }) == Contains("1.32 GiB is missing"));
  CHECK(refusal_of([] { limits_for({.pool_tokens = 65536}, false, 6 * kGiB); }) ==
        Contains("8.00 GiB is missing"));
  CHECK(refusal_of([] { limits_for({.pool_tokens = 65536}, false, 6 * kGiB); }) ==
        Contains("-c 7232 would fit"));
  CHECK(refusal_of([] { limits_for({.slots = -1}, true, 24 * kGiB); }) == Contains("-np"));
}

}  // namespace
}  // namespace tessera::test
