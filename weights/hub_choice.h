// Which of a repository's files make up the model that was asked for.
#pragma once

#include <string>
#include <vector>

namespace tessera {

inline constexpr const char* kDefaultQuant = "Q4_K_M";

struct FileChoice {
  std::vector<std::string> gguf;  // The shards, in order; or none,
  bool safetensors = false;       // and then perhaps the repository is a safetensors folder.
};

// With no `quant`: the default one, or else safetensors, or else the only GGUF model there is.
FileChoice choose_files(const std::vector<std::string>& files, const std::string& quant);

// Each GGUF model's file, or its first shard. Vision projectors and the like are left out.
std::vector<std::string> gguf_models(const std::vector<std::string>& files);

}  // namespace tessera
