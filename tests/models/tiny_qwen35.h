// A small random Qwen3.5 with an MTP head.
#pragma once

#include "tests/models/tiny_model.h"

namespace tessera::test {

struct TinyQwen35 : TinyModel {
  TinyQwen35() {
    config = nlohmann::json::parse(R"({"model_type": "qwen3_5_text", "hidden_size": 64,
        "intermediate_size": 96, "num_hidden_layers": 4, "full_attention_interval": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "rms_norm_eps": 1e-6,
        "linear_num_key_heads": 1, "linear_num_value_heads": 2, "tie_word_embeddings": false,
        "max_position_embeddings": 1024})");
    std::erase_if(shapes, [](const auto& own) { return own.first.starts_with("model.layers."); });
    for (int layer = 0; layer < 4; ++layer)
      add_layer("model.layers." + std::to_string(layer), layer % 2 == 0);
    add_layer("mtp.layers.0", false);
    shapes["mtp.fc.weight"] = {kWidth, 2 * kWidth};
    for (const std::string norm : {"norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"})
      shapes["mtp." + norm + ".weight"] = {kWidth};
  }

  void add_layer(const std::string& layer, bool recurrent) {
    const auto add = [&](const char* name, const std::vector<int>& shape) {
      shapes[layer + "." + name + ".weight"] = shape;
    };
    add("input_layernorm", {kWidth});
    add("post_attention_layernorm", {kWidth});
    add("mlp.gate_proj", {96, kWidth});
    add("mlp.up_proj", {96, kWidth});
    add("mlp.down_proj", {kWidth, 96});
    if (recurrent) {
      add("linear_attn.in_proj_qkv", {512, kWidth});
      add("linear_attn.in_proj_z", {256, kWidth});
      add("linear_attn.in_proj_a", {2, kWidth});
      add("linear_attn.in_proj_b", {2, kWidth});
      add("linear_attn.conv1d", {512, 4});
      add("linear_attn.norm", {128});
      add("linear_attn.out_proj", {kWidth, 256});
      shapes[layer + ".linear_attn.A_log"] = shapes[layer + ".linear_attn.dt_bias"] = {2};
      return;
    }
    add("self_attn.q_proj", {256, kWidth});
    add("self_attn.k_proj", {64, kWidth});
    add("self_attn.v_proj", {64, kWidth});
    add("self_attn.q_norm", {64});
    add("self_attn.k_norm", {64});
    add("self_attn.o_proj", {kWidth, 128});
  }
};

}  // namespace tessera::test
