// Finished responses in memory, for `previous_response_id` and `item_reference`.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "server/api/dialect.h"
#include "server/limits.h"

namespace tessera {

// A tenant sees only its own. When it is full, the tenant with the most bytes loses its least
// recently used response. Thread-safe, and its methods throw ApiError.
class ResponseStore {
 public:
  explicit ResponseStore(size_t max_bytes = kMaxStoredResponseBytes) : max_bytes_(max_bytes) {}

  // read_response(), after what `body` refers to has been put into its `input`. The job stores its
  // response, unless `store` is false.
  Job read(Json& body, const ServedModel& model, const std::string& tenant);

  std::string retrieve(const std::string& id, const std::string& tenant);
  std::string remove(const std::string& id, const std::string& tenant);

 private:
  struct Entry {
    std::string id;
    std::string input;  // This and the rest are JSON.
    std::string response;
    std::map<std::string, std::string> items;  // Of its output, by id.
    size_t bytes = 0;
  };
  using Entries = std::list<std::shared_ptr<const Entry>>;  // The latest used is last.

  struct Shelf {
    Entries entries;
    std::map<std::string, Entries::iterator> by_id;  // Of a response, or of an item.
    size_t bytes = 0;
  };

  std::shared_ptr<const Entry> find(const std::string& id, const std::string& tenant);
  std::shared_ptr<const Entry> find_response(const std::string& id, const std::string& tenant,
                                             const std::string& field);
  Json whole_input(const Field& body, const std::string& tenant);
  void add(const std::string& tenant, std::string input, const Json& response);
  void erase(Shelf& shelf, Entries::iterator place);

  const size_t max_bytes_;
  std::mutex mutex_;
  std::map<std::string, Shelf> shelves_;
  size_t bytes_ = 0;
};

}  // namespace tessera
