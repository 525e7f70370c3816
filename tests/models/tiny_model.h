// A small random llama, saved as a safetensors folder.
#pragma once

#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "tests/weights/scratch.h"
#include "weights/model_files.h"

namespace tessera::test {

struct TinyModel {
  static constexpr int kVocab = 200;
  static constexpr int kWidth = 64;

  nlohmann::json config = nlohmann::json::parse(R"({
      "model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
      "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "rms_norm_eps": 1e-5,
      "max_position_embeddings": 1024, "tie_word_embeddings": false})");
  std::map<std::string, std::vector<int>> shapes = {{"model.embed_tokens.weight", {kVocab, kWidth}},
                                                    {"model.norm.weight", {kWidth}},
                                                    {"lm_head.weight", {kVocab, kWidth}}};
  std::map<std::string, std::vector<int>> tables;  // I64 matrices, of alternating zeros and ones.
  ScratchFolder folder;

  TinyModel() {
    for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
      shapes[layer + "input_layernorm.weight"] = {kWidth};
      shapes[layer + "self_attn.q_proj.weight"] = {128, kWidth};
      shapes[layer + "self_attn.k_proj.weight"] = {64, kWidth};
      shapes[layer + "self_attn.v_proj.weight"] = {64, kWidth};
      shapes[layer + "self_attn.o_proj.weight"] = {kWidth, 128};
      shapes[layer + "post_attention_layernorm.weight"] = {kWidth};
      shapes[layer + "mlp.gate_proj.weight"] = {96, kWidth};
      shapes[layer + "mlp.up_proj.weight"] = {96, kWidth};
      shapes[layer + "mlp.down_proj.weight"] = {kWidth, 96};
    }
  }

  ModelFiles save() const {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    nlohmann::json header;
    std::string data;
    for (const auto& [name, shape] : shapes) {
      const size_t begin = data.size();
      const bool matrix = shape.size() == 2;
      const float deviation = matrix ? 1.5F / std::sqrt(static_cast<float>(shape[1])) : 1;
      for (int left = shape[0] * (matrix ? shape[1] : 1); left > 0; --left)
        data += bytes_of(deviation * normal(random));
      header[name] = {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", {begin, data.size()}}};
    }
    for (const auto& [name, shape] : tables) {
      const size_t begin = data.size();
      for (int i = 0; i < shape[0] * shape[1]; ++i) data += bytes_of(int64_t{i % 2});
      header[name] = {{"dtype", "I64"}, {"shape", shape}, {"data_offsets", {begin, data.size()}}};
    }
    folder.write("config.json", config.dump());
    return ModelFiles(folder.write("model.safetensors", counted(header.dump()) + data));
  }
};

}  // namespace tessera::test
