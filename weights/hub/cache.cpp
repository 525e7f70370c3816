#include "weights/hub/cache.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <system_error>

#include "weights/file.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;

constexpr int kListingVersion = 1;
constexpr size_t kSha1Digits = 40;
constexpr size_t kSha256Digits = 64;
constexpr const char* kHowToMove =
    "HF_HOME moves the cache, unless LLAMA_CACHE or HF_HUB_CACHE is set";

bool is_hash(const std::string& text) {
  return (text.size() == kSha1Digits || text.size() == kSha256Digits) &&
         text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return path.is_relative() && path.has_filename() &&
         std::ranges::none_of(name, [](unsigned char c) { return c < ' '; }) &&
         std::ranges::none_of(path, [](const fs::path& part) { return part == ".."; });
}

std::optional<uint64_t> size_of(const fs::path& path) {
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  return error ? std::nullopt : std::optional(size);
}

// Empty if there is no such ref.
std::string commit_in(const fs::path& ref) {
  return size_of(ref) ? read_text(ref).substr(0, kSha1Digits) : "";
}

void make_folders(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) refuse(folder, "cannot be created: {}; {}", error.message(), kHowToMove);
}

// Opened for writing, and created if need be.
class OpenFile {
 public:
  explicit OpenFile(const fs::path& path) : path_(path) {
    make_folders(path.parent_path());
    descriptor_ = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    check(descriptor_);
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { close(descriptor_); }

  void write(uint64_t offset, std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written =
          pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
      check(written);
      offset += written;
      bytes.remove_prefix(written);
    }
  }

  void flush() const { check(fsync(descriptor_)); }

  // Holds the lock until the file is closed. False if its last holder has deleted it meanwhile.
  bool lock(const std::string& guarded) const {
    if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0) {
      spdlog::info("waiting for another process that is downloading {}", guarded);
      check(flock(descriptor_, LOCK_EX));
    }
    struct stat status{};
    check(fstat(descriptor_, &status));
    return status.st_nlink > 0;
  }

 private:
  void check(ssize_t result) const {
    if (result < 0) refuse(path_, "cannot be written: {}", std::generic_category().message(errno));
  }

  fs::path path_;
  int descriptor_ = -1;
};

bool is_intact(const fs::path& path, const RemoteFile& file) {
  const MappedFile contents(path);
  const bool git = file.hash.size() == kSha1Digits;
  const std::string prefix = git ? fmt::format("blob {}{}", file.size, '\0') : "";
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash(EVP_MD_CTX_new(),
                                                                     EVP_MD_CTX_free);
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  if (!hash || EVP_DigestInit(hash.get(), git ? EVP_sha1() : EVP_sha256()) != 1 ||
      EVP_DigestUpdate(hash.get(), prefix.data(), prefix.size()) != 1 ||
      EVP_DigestUpdate(hash.get(), contents.bytes().data(), contents.bytes().size()) != 1 ||
      EVP_DigestFinal(hash.get(), digest.data(), &length) != 1)
    refuse(path, "OpenSSL could not compute its checksum");
  return fmt::format("{:02x}", fmt::join(std::span(digest).first(length), "")) == file.hash;
}

void complete(const fs::path& partial, uint64_t have, const RemoteFile& file,
              const FileSource& source) {
  const OpenFile out(partial);
  if (have >= file.size) return;
  if (const uint64_t room = fs::space(partial).available; room < file.size - have)
    refuse(file.path, "it needs {} in {}, where {} is free; {}", format_bytes(file.size - have),
           partial.parent_path().string(), format_bytes(room), kHowToMove);
  source(have, [&](uint64_t offset, std::string_view piece) {
    if (offset + piece.size() > file.size)
      refuse(file.path, "the server sent more than the {} bytes that it announced", file.size);
    out.write(offset, piece);
  });
  out.flush();
}

void download(const fs::path& blob, const RemoteFile& file, const FileSource& source) {
  const fs::path partial = blob.string() + ".incomplete";
  while (true) {
    const uint64_t have = size_of(partial).value_or(0);
    complete(partial, have, file, source);
    if (is_intact(partial, file)) break;
    fs::remove(partial);
    // If we resumed, the fault may lie in what was there before.
    if (have == 0) refuse(file.path, "the download is damaged: its checksum is not the hub's");
  }
  fs::rename(partial, blob);
}

}  // namespace

RepoCache::RepoCache(const fs::path& cache, const std::string& repo) {
  std::string folder = "models--" + repo;
  if (const size_t slash = folder.find('/'); slash != std::string::npos)
    folder.replace(slash, 1, "--");
  root_ = cache / folder;
  locks_ = cache / ".locks" / folder;
}

fs::path RepoCache::snapshot(const std::string& commit) const {
  if (!is_hash(commit)) refuse(root_, "the hub named the invalid commit {}", quote(commit));
  return root_ / "snapshots" / commit;
}

fs::path RepoCache::ref(const std::string& revision) const {
  if (!stays_inside(revision))
    throw std::runtime_error(fmt::format("{} is not a branch, a tag or a commit", quote(revision)));
  return root_ / "refs" / revision;
}

std::optional<std::string> RepoCache::commit_of(const fs::path& file) const {
  const fs::path within = file.lexically_relative(root_ / "snapshots");
  if (within.empty() || !is_hash(*within.begin())) return std::nullopt;
  return *within.begin();
}

std::vector<fs::path> RepoCache::snapshots(const std::string& revision) const {
  const std::string commit = is_hash(revision) ? revision : commit_in(ref(revision));
  std::error_code none_yet;
  std::vector<fs::path> found;
  if (revision == kMainBranch) {
    std::set<std::string> named;  // Main's own, which is added last, and those of other branches.
    for (const fs::path& file : fs::recursive_directory_iterator(root_ / "refs", none_yet))
      named.insert(commit_in(file));
    for (const fs::directory_entry& entry : fs::directory_iterator(root_ / "snapshots", none_yet))
      if (entry.is_directory() && !named.contains(entry.path().filename()))
        found.push_back(entry.path());
    std::ranges::sort(found, std::greater<>(),
                      [](const fs::path& path) { return fs::last_write_time(path); });
  }
  if (is_hash(commit) && fs::is_directory(snapshot(commit), none_yet))
    found.insert(found.begin(), snapshot(commit));
  return found;
}

void RepoCache::set_ref(const std::string& revision, const std::string& commit) const {
  const fs::path file = ref(revision);
  if (revision == commit || commit_in(file) == commit) return;  // A full cache may be read-only.
  replace(file, commit);
}

void RepoCache::replace(const fs::path& file, std::string_view contents) const {
  const fs::path draft = locks_ / fmt::format("draft.{}", getpid());
  fs::remove(draft);
  OpenFile(draft).write(0, contents);
  make_folders(file.parent_path());
  fs::rename(draft, file);
}

fs::path RepoCache::listing_file(const std::string& commit) const {
  return root_ / ".tessera" / (commit + ".json");
}

std::optional<std::vector<std::string>> RepoCache::listing(const std::string& commit) const try {
  const auto saved = nlohmann::json::parse(read_text(listing_file(commit)));
  if (saved.at("version") != kListingVersion) return std::nullopt;
  return saved.at("files").get<std::vector<std::string>>();
} catch (const std::exception&) {
  return std::nullopt;
}

void RepoCache::save_listing(const std::string& commit, const std::vector<std::string>& files) const
    try {
  if (!fs::exists(snapshot(commit)) || listing(commit) == files) return;
  replace(listing_file(commit),
          nlohmann::json{{"version", kListingVersion}, {"files", files}}.dump());
} catch (const std::runtime_error& error) {
  spdlog::debug("the hub's listing is not saved: {}", error.what());
}

fs::path RepoCache::link_to(const std::string& commit, const RemoteFile& file) const {
  if (!stays_inside(file.path) || !is_hash(file.hash))
    refuse(root_, "the hub listed {} with an invalid name or checksum", quote(file.path));
  return (snapshot(commit) / file.path).lexically_normal();
}

fs::path RepoCache::blob_of(const RemoteFile& file) const {
  return (root_ / "blobs" / file.hash).lexically_normal();
}

bool RepoCache::has(const std::string& commit, const RemoteFile& file) const {
  return size_of(link_to(commit, file)) == file.size || size_of(blob_of(file)) == file.size;
}

void RepoCache::add(const std::string& commit, const RemoteFile& file,
                    const FileSource& source) const {
  const fs::path link = link_to(commit, file);
  if (size_of(link) == file.size) return;

  std::optional<OpenFile> lock;
  while (!lock.emplace(locks_ / (file.hash + ".lock")).lock(file.path)) {
  }
  if (size_of(link) == file.size) return;

  const fs::path blob = blob_of(file);
  if (size_of(blob) != file.size) download(blob, file, source);
  make_folders(link.parent_path());
  fs::remove(link);
  fs::create_symlink(blob.lexically_relative(link.parent_path()), link);
}

}  // namespace tessera
