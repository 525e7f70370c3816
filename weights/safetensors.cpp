// A folder as transformers saves it: config.json, and weights in one file or in indexed shards.
// Each file is the length of a JSON header, that header, then the tensors' data.
// An I64 tensor is given as I32, with one more dimension for the low and the high word.
#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>
#include <set>

#include "weights/formats.h"
#include "weights/repack/repacker.h"
#include "weights/shards.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr uint64_t kLongestHeader = 100'000'000;  // The format's own limit.
constexpr size_t kMaxDimensions = 8;

bool is_list_of_sizes(const json& entry, const char* key) {
  return entry.contains(key) && entry[key].is_array() && entry[key].size() <= kMaxDimensions &&
         std::ranges::all_of(entry[key], &json::is_number_unsigned);
}

StoredTensor read_entry(const std::string& name, const json& entry, const MappedFile& file,
                        uint64_t data_start) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string() ||
      !is_list_of_sizes(entry, "shape") || !is_list_of_sizes(entry, "data_offsets") ||
      entry["data_offsets"].size() != 2)
    refuse(file.path(), "the header is damaged at tensor {}", quote(name));

  const bool wide = entry["dtype"] == "I64";
  const auto dtype = wide ? "I32" : entry["dtype"].get<std::string>();
  constexpr std::array kTypes{TensorType::F32, TensorType::F16, TensorType::BF16, TensorType::I32};
  const auto* type =
      std::ranges::find(kTypes, dtype, [](TensorType t) { return traits_of(t).name; });
  // Quantised weights and their scales, which are repacked once all files have been read.
  static constexpr std::string_view kByteTypes[] = {"U8", "I8", "F8_E4M3", "F8_E8M0"};
  const auto* byte_type = std::ranges::find(kByteTypes, dtype);
  StoredTensor tensor{name, TensorType::I32, entry["shape"].get<std::vector<int64_t>>()};
  std::optional<TypeTraits> layout;
  if (type != kTypes.end()) {
    tensor.type = *type;
  } else if (byte_type != std::end(kByteTypes)) {
    tensor.source = *byte_type;
    layout = {tensor.type, tensor.source, 1, 1};
  } else {
    refuse(file.path(), "tensor {} has the unsupported type {}; {}", quote(name), quote(dtype),
           kSupportedQuantisations);
  }
  if (wide) tensor.shape.push_back(2);
  const auto begin = entry["data_offsets"][0].get<uint64_t>();
  locate(tensor, file, data_start, begin, layout);
  if (entry["data_offsets"][1].get<uint64_t>() != begin + tensor.bytes)
    refuse(file.path(), "the size of tensor {} does not match its shape", quote(name));
  return tensor;
}

void read_file(const fs::path& path, FileContents& contents) {
  MappedFile file = map_weights(path);
  const std::string_view bytes = file.text();
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), std::min(bytes.size(), sizeof length));
  if (length > kLongestHeader || sizeof length + length > bytes.size())
    refuse(path, "the file is truncated or not safetensors: its header runs past its end");

  const json header = parse_object(bytes.substr(sizeof length, length), path);
  std::vector<StoredTensor> tensors;
  // An EAGLE drafter's t2d is a mask of booleans, which says nothing that its d2t does not.
  for (const auto& [name, entry] : header.items())
    if (name != "__metadata__" && name != "t2d")
      tensors.push_back(read_entry(name, entry, file, sizeof length + length));
  contents.add(std::move(file), std::move(tensors));
}

// A NUL would cut the name short, and other control characters would reach a terminal in messages.
bool is_plain_name(std::string_view name) {
  return std::ranges::none_of(name, [](unsigned char c) { return c == '/' || std::iscntrl(c); });
}

std::vector<std::string> weight_files(const fs::path& folder) {
  if (fs::exists(folder / kSafetensorsFile)) return {kSafetensorsFile};
  if (fs::exists(folder / kSafetensorsIndex)) return safetensors_shards(folder / kSafetensorsIndex);
  for (const fs::path& file : fs::directory_iterator(folder))
    if (file.extension() == ".gguf")
      refuse(folder, "this is a folder; name a GGUF file in it, such as {}",
             quote(file.filename().string()));
  refuse(folder, "the folder has neither {} nor {}", kSafetensorsFile, kSafetensorsIndex);
}

}  // namespace

std::vector<std::string> safetensors_shards(const fs::path& index) {
  const json contents = parse_object(read_text(index), index);
  if (!contents.contains("weight_map") || !contents["weight_map"].is_object())
    refuse(index, "weight_map is missing");
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : contents["weight_map"].items()) {
    if (!shard.is_string() || !is_plain_name(shard.get<std::string>()))
      refuse(index, "tensor {} is not mapped to a file in this folder", quote(tensor));
    shards.insert(shard.get<std::string>());
  }
  return {shards.begin(), shards.end()};
}

FileContents read_safetensors_config(const fs::path& folder) {
  const fs::path config = folder / "config.json";
  FileContents contents{.format = FileFormat::kSafetensors, .path = folder, .lists_tensors = false};
  contents.metadata = parse_object(read_text(config), config);
  repack::check_quantisation(contents);
  return contents;
}

FileContents read_safetensors(const fs::path& folder) {
  const std::vector<std::string> files = weight_files(folder);
  FileContents contents = read_safetensors_config(folder);
  contents.lists_tensors = true;
  for (const std::string& name : files) read_file(folder / name, contents);
  repack::repack_safetensors(contents);
  return contents;
}

}  // namespace tessera
