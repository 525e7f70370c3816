// The names of a model's parts.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tessera {

// All the shards that "NAME-00002-of-00003.gguf" belongs with, in order. Any other name is alone.
std::vector<std::string> gguf_shards(const std::string& name);

inline constexpr const char* kSafetensorsFile = "model.safetensors";
inline constexpr const char* kSafetensorsIndex = "model.safetensors.index.json";

// The files that a safetensors index names. All lie in the index's own folder.
std::vector<std::string> safetensors_shards(const std::filesystem::path& index);

}  // namespace tessera
