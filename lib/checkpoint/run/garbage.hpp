// Deleting a step of a run, and clearing away what killed saves and deletions have left.
#pragma once

#include "checkpoint/run/run_folder.hpp"

namespace dscheckpoint::checkpoint {

// The checkpoint stops being one, durably and in one step, before any of its data goes. What a
// crash leaves is an abandoned save. Other people's files stay, and then so does the folder.
void delete_checkpoint(aio::Context& context, const aio::Path& directory);

// Removes garbage, or with `dry_run` only lists it. Failures are warnings.
class GarbageCollector {
public:
  GarbageCollector(aio::Context& context, bool dry_run, Spared spared = {})
      : context_(context), dry_run_(dry_run), spared_(std::move(spared)) {}

  void collect_rendezvous(const aio::Path& path);
  void collect_step(const aio::Path& directory);

  Garbage garbage;

private:
  aio::Context& context_;
  bool dry_run_;
  Spared spared_;
};

} // namespace dscheckpoint::checkpoint
