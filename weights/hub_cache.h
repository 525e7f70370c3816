// One repository in huggingface_hub's cache:
//
//   models--OWNER--NAME/blobs/HASH               a file's contents; HASH.incomplete while it
//   arrives
//                       snapshots/COMMIT/PATH    a link to a blob
//                       refs/main                the commit
//   .locks/models--OWNER--NAME/HASH.lock         held by whoever writes that blob
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "weights/http.h"

namespace tessera {

struct RemoteFile {
  std::string path;
  std::string hash;  // SHA-256 for a large file; otherwise Git's SHA-1 of the blob.
  uint64_t size = 0;
};

// Sends a file to a sink, from an offset or from before it. It throws if it cannot finish.
using FileSource = std::function<void(uint64_t offset, const BodySink& sink)>;

// Commits, hashes and paths come from a server. Any that could lead out of the cache is refused.
class RepoCache {
 public:
  RepoCache(const std::filesystem::path& cache, const std::string& repo);

  std::filesystem::path snapshot(const std::string& commit) const;
  std::vector<std::filesystem::path> snapshots() const;  // That of main, then the newest first.
  void set_main(const std::string& commit) const;

  // Puts a file into a snapshot, taking from `source` only what the cache lacks.
  void add(const std::string& commit, const RemoteFile& file, const FileSource& source) const;

 private:
  std::filesystem::path root_, locks_;
};

}  // namespace tessera
