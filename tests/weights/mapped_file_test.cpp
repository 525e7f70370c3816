// What becomes of a mapping when its file changes.
#include <doctest/doctest.h>

#include "tests/weights/scratch.h"
#include "weights/file.h"

namespace tessera::test {
namespace {

namespace fs = std::filesystem;
using doctest::Contains;

struct Mapped {
  const ScratchFolder folder;
  const std::string contents = std::string(1 << 18, 'x');
  const fs::path path = folder.write("weights", contents);
  const MappedFile file{path};

  doctest::String verdict() const {
    return refusal_of([&] { file.require_unchanged(); });
  }
};

TEST_CASE_FIXTURE(Mapped, "reading a truncated file gives an error, and no signal") {
  fs::resize_file(path, 100);
  CHECK(file.text().back() == '\0');
  CHECK(verdict() == Contains("weights: the file was modified while in use"));
}

TEST_CASE_FIXTURE(Mapped, "a failed read is reported even if the file looks as it did") {
  const auto time = fs::last_write_time(path);
  fs::resize_file(path, 0);
  CHECK(file.text().front() == '\0');
  folder.write("weights", contents);
  fs::last_write_time(path, time);
  CHECK(verdict() == Contains("weights: cannot be read"));
}

TEST_CASE_FIXTURE(Mapped, "an overwritten file is noticed, by a later mapping too") {
  overwrite_in_place(path);
  CHECK(verdict() == Contains("modified"));
  CHECK(refusal_of([&] { file.map_again().require_unchanged(); }) == Contains("modified"));
}

TEST_CASE_FIXTURE(Mapped, "a file may be linked, protected, replaced and deleted") {
  fs::create_hard_link(path, folder.path() / "link");
  fs::permissions(path, fs::perms::owner_read);
  replace_by_rename(path);
  fs::remove(folder.path() / "link");
  CHECK(file.map_again().text() == contents);
  CHECK(verdict() == "accepted");
}

}  // namespace
}  // namespace tessera::test
