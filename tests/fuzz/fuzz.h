// What a fuzz target defines, and what it may use. Any exception that escapes it is a finding.
#pragma once

#include <filesystem>
#include <source_location>
#include <string>
#include <string_view>

namespace tessera::fuzz {

void test_one(std::string_view input);

void require(bool property, std::source_location where = std::source_location::current());

std::string read_file(const std::filesystem::path& path);
// Into a folder that this process has to itself. Returns the file's path.
std::filesystem::path write_file(const std::string& name, std::string_view bytes);

}  // namespace tessera::fuzz
