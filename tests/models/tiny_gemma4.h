// A small random Gemma 4.
#pragma once

#include "tests/models/tiny_model.h"

namespace tessera::test {

// Like E4B: alternating sliding-window and global layers. The last two share earlier KV caches.
struct TinyGemma : TinyModel {
  static constexpr int kLayers = 6;
  static constexpr int kPerLayer = 32;

  TinyGemma() {
    config = nlohmann::json::parse(R"({"model_type": "gemma4", "text_config": {
        "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 6, "sliding_window": 24,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "global_head_dim": 128,
        "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32,
        "max_position_embeddings": 1024, "final_logit_softcapping": 30,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention",
                        "full_attention", "sliding_attention", "full_attention"],
        "rope_parameters": {
          "sliding_attention": {"rope_theta": 1e4},
          "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}}})");
    shapes.clear();
    add("embed_tokens", {kVocab, kWidth});
    add("embed_tokens_per_layer", {kVocab, kLayers * kPerLayer});
    add("per_layer_model_projection", {kLayers * kPerLayer, kWidth});
    add("per_layer_projection_norm", {kPerLayer});
    add("norm", {kWidth});
    for (int layer = 0; layer < kLayers; ++layer) add_layer(layer);
  }

  void add(const std::string& name, const std::vector<int>& shape) {
    shapes["model.language_model." + name + ".weight"] = shape;
  }

  void add_layer(int index) {
    const std::string layer = "layers." + std::to_string(index) + ".";
    const int size = index % 2 == 0 ? 64 : 128;
    for (const char* norm :
         {"input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm",
          "post_feedforward_layernorm", "post_per_layer_input_norm"})
      add(layer + norm, {kWidth});
    add(layer + "self_attn.q_proj", {2 * size, kWidth});
    add(layer + "self_attn.q_norm", {size});
    add(layer + "self_attn.o_proj", {kWidth, 2 * size});
    add(layer + "mlp.gate_proj", {96, kWidth});
    add(layer + "mlp.up_proj", {96, kWidth});
    add(layer + "mlp.down_proj", {kWidth, 96});
    add(layer + "per_layer_input_gate", {kPerLayer, kWidth});
    add(layer + "per_layer_projection", {kWidth, kPerLayer});
    if (index >= kLayers - 2) return;
    add(layer + "self_attn.k_proj", {size, kWidth});
    add(layer + "self_attn.k_norm", {size});
    add(layer + "self_attn.v_proj", {size, kWidth});
  }
};

}  // namespace tessera::test
