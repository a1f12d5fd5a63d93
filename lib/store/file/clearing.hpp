// Removing the files of saves that were abandoned or replaced.
#pragma once

#include "store/file/ownership.hpp"

namespace dscheckpoint::store {

bool is_committed_save(aio::Context& context, const Place& directory, std::string_view id);
// Whether a process holds one of the save's markers, or there is no telling.
bool is_running(aio::Context& context, const Place& directory, const std::string& id,
                const SaveFiles& files);

// Removes the files of saves whose process is gone, and warns of what it cannot remove. Each such
// save is first made unable to commit, so a wrong guess costs it an error and harms nothing.
void clear_abandoned(aio::Context& context, const Place& directory, std::string_view own_id,
                     const Spared& spared = {});
// The same, for only those saves that are unable to commit already.
void clear_dead(aio::Context& context, const Place& directory);

// Returns whether all of them are gone.
bool discard_shards(aio::Context& context, const Place& directory, const SaveFiles& files);

// Removes the shards of earlier generations, if the manifest is still the one with `stamp`, which
// must be durable. Otherwise the later save that replaced it does so. Failures are warnings.
// `vouched` is as for own_files().
void clear_replaced(aio::Context& context, const Place& directory, std::string_view own_id,
                    std::string_view stamp, const FileNames& vouched = {});

} // namespace dscheckpoint::store
