// Reading a checkpoint's objects as stored bytes and checking them, without decoding any block.
#pragma once

#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

struct CheckedObject {
  // A range of the object that one checksum covers. It starts where the previous stretch ends.
  // `is_sound` gets its bytes padded with zeros to a whole page.
  struct Stretch {
    std::uint64_t end;
    std::function<bool(std::span<const std::byte>)> is_sound;
  };

  std::string name;
  std::uint64_t size_bytes = 0;
  const SealedPart* sealed = nullptr; // set for a sealed file, which may lie at its path
  std::vector<Stretch> stretches;
};

// Returns the objects of shard `index`: the shard, its parity, and any sealed file that starts in
// it.
std::vector<CheckedObject> objects_of_shard(aio::Context& context, const store::Stored& stored,
                                            std::size_t index);

// Reads `from`, and throws ErrorKind::damaged unless it matches `object`. Several threads start the
// ranges in order, and pass each to `take` once it is checked. `progress` is the state of the whole
// copy before this object.
using TakeRange = std::function<void(std::uint64_t offset, std::span<const std::byte>)>;
void read_checked(aio::Context& context, const CheckedObject& object, store::Object& from,
                  Progress progress, const TakeRange& take);

} // namespace dscheckpoint::checkpoint
