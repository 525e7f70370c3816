// The readers behind ModelFiles, and what they share.
#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "weights/file.h"
#include "weights/model_files.h"

namespace tessera {

struct FileContents {
  FileFormat format = FileFormat::kGguf;
  std::filesystem::path path;
  nlohmann::json metadata;
  std::vector<MappedFile> files;
  std::vector<StoredTensor> tensors;
  std::map<std::string, size_t, std::less<>> index_of;

  // Takes a file and its tensors, which may neither overlap nor repeat a name.
  void add(MappedFile file, std::vector<StoredTensor> found);
};

FileContents read_gguf(const std::filesystem::path& path);
FileContents read_safetensors(const std::filesystem::path& folder);

// Maps a file of weights, refusing an empty one or the stand-in that `git clone` may leave.
MappedFile map_weights(const std::filesystem::path& path);

// Sets the `data` and `bytes` of a tensor that starts `offset` bytes after `data_start`.
void locate(StoredTensor& tensor, const MappedFile& file, uint64_t data_start, uint64_t offset);

// The JSON object in `text`, which came from `path`.
nlohmann::json parse_object(std::string_view text, const std::filesystem::path& path);

}  // namespace tessera
