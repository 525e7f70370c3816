// Which of a repository's files make up the model that was asked for.
#pragma once

#include <string>
#include <vector>

namespace tessera {

struct FileChoice {
  std::vector<std::string> gguf;  // The shards, in order; or none,
  bool safetensors = false;       // and then perhaps the repository is a safetensors folder.
};

// `quant` is a word of a GGUF file's name, or the whole name. Without one: Q4_K_M, or else
// safetensors, or else Q8_0, or else the first GGUF model.
FileChoice choose_files(const std::vector<std::string>& files, const std::string& quant);

// The drafter, such as "mtp-*.gguf", that goes best with a model in `folder`: one of the first of
// `prefixes` that there is, beside the model, and of the same `quant`, or else Q8_0. If `quant` is
// a file's name, that file or nothing.
FileChoice choose_drafter(const std::vector<std::string>& files,
                          const std::vector<std::string>& prefixes, const std::string& quant,
                          const std::string& folder = "");

// The vision projector for a model in `folder`: the nearest, and then the one in F16, BF16 or Q8_0.
FileChoice choose_projector(const std::vector<std::string>& files, const std::string& folder = "");

// Each GGUF model's file, or its first shard. Vision projectors and the like are left out, and so
// are draft models, unless `quant` names their kind.
std::vector<std::string> gguf_models(const std::vector<std::string>& files,
                                     const std::string& quant = "");

}  // namespace tessera
