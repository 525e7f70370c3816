// The readers behind ModelFiles, and what they share.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "weights/file.h"
#include "weights/model_files.h"

namespace tessera {

namespace repack {
class Memory;
}

inline constexpr std::string_view kSupportedQuantisations =
    "download a GGUF, or safetensors in AWQ, GPTQ, FP8, MXFP4 or NVFP4";

struct FileContents {
  FileFormat format = FileFormat::kGguf;
  std::filesystem::path path;
  nlohmann::json metadata;
  std::vector<MappedFile> files;
  std::vector<StoredTensor> tensors;
  std::map<std::string, size_t, std::less<>> index_of;
  bool lists_tensors = true;
  std::vector<StoredTensor> originals;  // Empty unless `tensors` differ from the files'.
  std::shared_ptr<repack::Memory> repacked;

  // Takes a file and its tensors, which may neither overlap nor repeat a name.
  void add(MappedFile file, std::vector<StoredTensor> found);
  void add(StoredTensor tensor, const std::filesystem::path& file);
};

FileContents read_gguf(const std::filesystem::path& path);
FileContents read_safetensors(const std::filesystem::path& folder);

// A file that is read from its start, and only as far as need be.
struct FileStart {
  std::filesystem::path path;
  uint64_t size = 0;
  std::function<std::string_view(uint64_t bytes)> first;  // At least so many, until the next call.
};

// What is known of a model before its weights arrive. GGUF's tensors then have no data, and a
// folder's are not listed.
FileContents read_gguf_headers(const std::vector<FileStart>& shards);
FileContents read_safetensors_config(const std::filesystem::path& folder);

// Maps a file of weights, refusing an empty one or the stand-in that `git clone` may leave.
MappedFile map_weights(const std::filesystem::path& path);

// Checks a tensor's shape, and sets its `bytes`. `layout` is that of a foreign type.
void measure(StoredTensor& tensor, const std::filesystem::path& file,
             std::optional<TypeTraits> layout = {});
// Sets the `data` and `bytes` of a tensor that starts `offset` bytes after `data_start`.
void locate(StoredTensor& tensor, const MappedFile& file, uint64_t data_start, uint64_t offset,
            std::optional<TypeTraits> layout = {});

// The JSON object in `text`, which came from `path`.
nlohmann::json parse_object(std::string_view text, const std::filesystem::path& path);

}  // namespace tessera
