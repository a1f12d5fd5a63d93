// A thread that gives signs of life, since a bucket has no lock that ends with its process.
#pragma once

#include "aio/ticker.hpp"
#include "store/bucket/folder.hpp"

namespace dscheckpoint::store::bucket {

inline constexpr unsigned heartbeats_per_lease = 8;

class Heartbeat : aio::Ticker {
public:
  // A beat that fails is only a missed sign of life.
  Heartbeat(const Folder& folder, Clock::duration interval, std::function<void(const Folder&)> beat)
      : Ticker(interval, [folder, beat = std::move(beat)](const std::atomic<bool>& stop) {
          beat(folder.with(Patience{.stop = &stop}));
        }) {}
};

} // namespace dscheckpoint::store::bucket
