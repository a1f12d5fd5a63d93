// The named, immutable objects in one place, such as a checkpoint's folder or a prefix in a bucket.
// A Store knows nothing of checkpoints: commits.hpp has the protocol that makes one from objects.
// tests/unit/store/store_test.cpp holds every store to this contract.
#pragma once

#include "aio/side_by_side.hpp"
#include "store/object.hpp"

namespace dscheckpoint::store {

enum class Presence {
  absent,
  present,
  linked,   // present, through a link
  dangling, // a link to nothing
  other,    // something that cannot hold objects, such as a file
};

// A Store is cheap to make, holds nothing open, and must not outlive its context. Threads may
// share it.
class Store {
public:
  virtual ~Store() = default;

  [[nodiscard]] virtual Presence presence() = 0;
  // Throws an error that says what is wrong, unless the place is there and can hold objects.
  virtual void check_present() = 0;
  // Returns the sorted names of the objects and of the places inside this one.
  [[nodiscard]] virtual std::vector<std::string> list() = 0;
  // Returns the names of the places inside this one. The list may name objects too.
  [[nodiscard]] virtual std::vector<std::string> list_places() { return list(); }

  // Both return nothing if the object is missing.
  [[nodiscard]] virtual std::optional<ObjectStatus> status(std::string_view name) = 0;
  [[nodiscard]] virtual std::shared_ptr<Object> open(std::string_view name, ReadHints hints) = 0;
  // Returns each object's size, or nothing for one that is missing. Where a request has a price,
  // this is far cheaper than a status() of each.
  [[nodiscard]] virtual std::vector<std::optional<std::uint64_t>>
  sizes(const std::vector<std::string>& names) {
    std::vector<std::optional<std::uint64_t>> found(names.size());
    aio::side_by_side(names.size(), [&](std::size_t i) { found[i] = size_in(status(names[i])); });
    return found;
  }
  virtual std::unique_ptr<Channel> make_channel(unsigned depth, std::size_t buffer_bytes) = 0;
  // Where each read has a price, neighbouring blocks are read together up to this size.
  [[nodiscard]] virtual std::size_t joined_read_bytes() const { return 0; }

  // These write outside any transaction, for repairs and for a run's bookkeeping. Their effects
  // survive a power cut once persist() has returned.
  virtual std::shared_ptr<ObjectWriter> create(std::string_view name, WriteHints hints) = 0;
  // Gives `name` the content of `draft` in one step, and removes `draft`.
  virtual void promote(std::string_view draft, std::string_view name, bool replace) = 0;
  virtual void remove(std::string_view name) = 0; // a failure is only a warning
  virtual void persist() = 0;
  // Creates the place if it is missing, and runs `work`. If that throws, a new place is removed.
  virtual void with_place(const std::function<void()>& work) = 0;
};

} // namespace dscheckpoint::store
