// One repository in huggingface_hub's cache:
//
//   models--OWNER--NAME/blobs/HASH               a file's contents; HASH.incomplete at first
//                       snapshots/COMMIT/PATH    a link to a blob
//                       refs/REVISION            the commit of a branch or a tag
//                       .tessera/COMMIT.json     {"version": 1, "files": [every PATH on the hub]}
//   .locks/models--OWNER--NAME/HASH.lock         held by whoever writes that blob
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "weights/hub/http.h"

namespace tessera {

inline constexpr const char* kMainBranch = "main";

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
  std::optional<std::string> commit_of(const std::filesystem::path& file) const;  // In a snapshot.
  // The revision's snapshot. For main, the older ones follow, newest first.
  std::vector<std::filesystem::path> snapshots(const std::string& revision) const;
  void set_ref(const std::string& revision, const std::string& commit) const;

  // All of a commit's files on the hub. Nothing for a snapshot that another program made.
  std::optional<std::vector<std::string>> listing(const std::string& commit) const;
  // Does nothing if the commit has no snapshot, or the cache is read-only.
  void save_listing(const std::string& commit, const std::vector<std::string>& files) const;

  bool has(const std::string& commit, const RemoteFile& file) const;  // Under any name.
  // Puts a file into a snapshot, taking from `source` only what the cache lacks.
  void add(const std::string& commit, const RemoteFile& file, const FileSource& source) const;

 private:
  std::filesystem::path ref(const std::string& revision) const;
  std::filesystem::path listing_file(const std::string& commit) const;
  void replace(const std::filesystem::path& file, std::string_view contents) const;  // Atomically.
  std::filesystem::path link_to(const std::string& commit, const RemoteFile& file) const;
  std::filesystem::path blob_of(const RemoteFile& file) const;

  std::filesystem::path root_, locks_;
};

}  // namespace tessera
