// A small random DeepSeek-V4.
#pragma once

#include "tests/models/tiny_model.h"

namespace tessera::test {

// One layer of each kind. The first routes by a table.
struct TinyDeepSeek : TinyModel {
  static constexpr int kRank = 32;
  static constexpr int kExperts = 4;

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

}  // namespace tessera::test
