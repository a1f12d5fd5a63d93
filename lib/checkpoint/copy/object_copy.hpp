// Copying the objects of a checkpoint's shards into a transaction, checking every byte on the way.
#pragma once

#include "checkpoint/copy/checked_object.hpp"

#include <map>

namespace dscheckpoint::checkpoint {

// Returns the name that an object of the source has in the copy `id`.
std::string name_in_copy(const std::string& id, const std::string& name);

// It borrows its arguments. With `verify`, it reads back what it has written.
class ObjectCopy {
public:
  ObjectCopy(aio::Context& context, const store::Stored& source, const store::Place& directory,
             store::Transaction& transaction, bool verify);

  // Lets later calls reuse the objects that interrupted copies have left in the destination.
  void find_leftovers();
  // Copies shard `index`, its parity, and any sealed file that starts in it.
  void copy_shard(std::size_t index);

  [[nodiscard]] std::uint64_t done_bytes() const { return progress_.bytes_done; }
  [[nodiscard]] std::uint64_t reused_bytes() const { return reused_bytes_; }

private:
  [[nodiscard]] std::string new_name(const std::string& name) const {
    return name_in_copy(transaction_.id(), name);
  }
  void check(const CheckedObject& object, const std::string& name);
  bool reuse(const CheckedObject& object);
  void transfer(const CheckedObject& object);

  aio::Context& context_;
  const store::Stored& source_;
  const store::Place& directory_;
  store::Transaction& transaction_;
  bool verify_;
  std::unique_ptr<store::Store> place_;
  Progress progress_{"copy"};
  std::uint64_t reused_bytes_ = 0;
  std::multimap<std::string, std::string> found_; // earlier saves' objects, by name without the ID
};

} // namespace dscheckpoint::checkpoint
