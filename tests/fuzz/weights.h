// What must hold of a model's files, in either format.
#pragma once

#include <optional>

#include "tests/fuzz/fuzz.h"
#include "weights/formats.h"

namespace tessera::fuzz {

// They are refused in one line that names a file, or else each tensor lies within one. The
// sanitizers cannot tell the latter, since the files are mapped.
inline std::optional<FileContents> check_weights(FileContents (*read)(const std::filesystem::path&),
                                                 const std::filesystem::path& path) {
  std::optional<FileContents> contents;
  try {
    contents = read(path);
  } catch (const std::runtime_error& error) {
    const std::string_view message = error.what();
    require(message.starts_with(path.string()) && message.find('\n') == std::string_view::npos);
    return std::nullopt;
  }
  for (const StoredTensor& tensor : contents->tensors) {
    const TypeTraits traits = traits_of(tensor.type);
    require(static_cast<size_t>(tensor.elements() / traits.block_weights * traits.block_bytes) ==
            tensor.bytes);
    require(std::ranges::any_of(contents->files, [&](const MappedFile& file) {
      const std::span bytes = file.bytes();
      return tensor.bytes <= bytes.size() && tensor.data >= bytes.data() &&
             tensor.data <= bytes.data() + bytes.size() - tensor.bytes;
    }));
    require(&contents->tensors[contents->index_of.at(tensor.name)] == &tensor);
  }
  return contents;
}

}  // namespace tessera::fuzz
