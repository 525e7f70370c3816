// DeepSeek-V4's steps stay on the device. test_deepseek4.py checks what they compute.
#include <doctest/doctest.h>

#include <algorithm>

#include "models/load.h"
#include "tests/models/tiny_model.h"

namespace tessera::test {
namespace {

constexpr int kRank = 32;
constexpr int kExperts = 4;

// One layer of each kind. The first routes by a table.
struct TinyDeepSeek : TinyModel {
  TinyDeepSeek() {
    config = nlohmann::json::parse(R"({
        "model_type": "deepseek_v4", "hidden_size": 64, "num_hidden_layers": 3,
        "num_attention_heads": 2, "sliding_window": 16, "q_lora_rank": 32, "o_groups": 2,
        "o_lora_rank": 32, "compress_ratios": [0, 4, 128], "index_n_heads": 4, "index_topk": 8,
        "hc_sinkhorn_iters": 20, "num_hash_layers": 1, "n_routed_experts": 4,
        "num_experts_per_tok": 2, "moe_intermediate_size": 32})");
    std::erase_if(shapes,
                  [](const auto& entry) { return entry.first.starts_with("model.layers"); });
    add_mixer("model.hc_head.hc_", 4, 1);
    for (const char* index : {"0", "1", "2"}) add_layer("model.layers." + std::string(index) + ".");
    tables["model.layers.0.ffn.gate.tid2eid"] = {kVocab, 2};
    add_compressor("model.layers.1.attn.compressor.", 4, 1024, 512);
    add_compressor("model.layers.1.attn.indexer.compressor.", 4, 256, 128);
    shapes["model.layers.1.attn.indexer.weights_proj.weight"] = {4, kWidth};
    shapes["model.layers.1.attn.indexer.wq_b.weight"] = {512, kRank};
    add_compressor("model.layers.2.attn.compressor.", 128, 512, 512);
  }

  void add_mixer(const std::string& name, int gates, int parts) {
    shapes[name + "fn"] = {gates, 4 * kWidth};
    shapes[name + "base"] = {gates};
    shapes[name + "scale"] = {parts};
  }

  void add_compressor(const std::string& name, int ratio, int inputs, int width) {
    shapes[name + "wkv.weight"] = shapes[name + "wgate.weight"] = {inputs, kWidth};
    shapes[name + "ape"] = {ratio, inputs};
    shapes[name + "norm.weight"] = {width};
  }

  void add_expert(const std::string& name) {
    shapes[name + ".w1.weight"] = shapes[name + ".w3.weight"] = {kRank, kWidth};
    shapes[name + ".w2.weight"] = {kWidth, kRank};
  }

  void add_layer(const std::string& layer) {
    add_mixer(layer + "hc_attn_", 24, 3);
    add_mixer(layer + "hc_ffn_", 24, 3);
    shapes[layer + "attn_norm.weight"] = shapes[layer + "ffn_norm.weight"] = {kWidth};
    shapes[layer + "attn.wq_a.weight"] = {kRank, kWidth};
    shapes[layer + "attn.q_norm.weight"] = {kRank};
    shapes[layer + "attn.wq_b.weight"] = {1024, kRank};
    shapes[layer + "attn.wkv.weight"] = {512, kWidth};
    shapes[layer + "attn.norm.weight"] = {512};
    shapes[layer + "attn.attn_sink"] = {2};
    shapes[layer + "attn.wo_a.weight"] = {2 * kRank, 512};
    shapes[layer + "attn.wo_b.weight"] = {kWidth, 2 * kRank};
    shapes[layer + "ffn.gate.weight"] = {kExperts, kWidth};
    add_expert(layer + "ffn.shared_experts");
    for (int i = 0; i < kExperts; ++i) add_expert(layer + "ffn.experts." + std::to_string(i));
  }
};

bool ran(const Trace& trace, std::string_view op) {
  return std::ranges::any_of(trace.kernels,
                             [&](const std::string& kernel) { return kernel.starts_with(op); });
}

void check_steps(const ModelFiles& files, const std::string& name, const std::string& kernels) {
  std::unique_ptr<Device> owned = open_device(name, {kernels, 2, true});
  Device& device = *owned;
  const LoadedModel model =
      load_model(files, std::move(owned),
                 {.pool_tokens = 512, .slots = 2, .step_tokens = 256, .early_exit = false});
  const std::vector<Token> tokens(140, 7);
  const std::vector<int32_t> pages = {0, 1, 2, 3, 4};
  int position = 0;
  const auto step = [&](int count, bool sample) {
    const StepSpan span{.position = position,
                        .tokens = std::span(tokens).first(count),
                        .pages = pages,
                        .sample = sample,
                        .window_pages = pages};
    position += count;
    device.take_trace();
    model.runner->launch({&span, 1});
    const Trace trace = device.take_trace();
    for (const SampleResult& result : model.runner->collect().samples) CHECK(result.finite);
    return trace;
  };
  model.runner->start(0, {}, {});

  // Steps that run every layer and sample nothing have nothing at all to bring back.
  for (const int count : {140, 1}) {
    const Trace layers = step(count, false);
    for (const char* op : {"streams/", "attention/", "experts/"}) CHECK(ran(layers, op));
    CHECK(layers.downloads == 0);
    CHECK(layers.waits == 0);
  }
  // The others copy their sampled tokens, after the last layer. A decode step is recorded once.
  for (const int count : {140, 1, 1}) {
    const Trace sampled = step(count, true);
    CHECK(sampled.downloads == 1);
    CHECK(sampled.waits == 0);
  }
  device.take_trace();
  device.synchronize();
  CHECK(device.take_trace().waits == 1);
}

TEST_CASE("DeepSeek-V4's layers copy nothing to the host, and it waits for none of them") {
  const TinyDeepSeek model;
  const ModelFiles files = model.save();
  for (const std::string& device : device_names())
    for (const std::string& kernels : kernel_sets(device)) {
      CAPTURE(device);
      CAPTURE(kernels);
      check_steps(files, device, kernels);
    }
}

}  // namespace
}  // namespace tessera::test
