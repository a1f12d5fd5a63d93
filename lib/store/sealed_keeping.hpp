// Putting mended files at their paths without losing what is there.
#pragma once

#include "dscheckpoint/repair.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::store {

// Why no file can be put at the sealed file's path, such as a folder of that name; none if it can.
std::optional<Fault> obstacle_to(aio::Context& context, const Place& directory,
                                 const SealedPart& file);

// A weights file that the manifest does not list, and that a loader could take in place of the
// sealed file or the other way round; none if there is no such file.
std::optional<Path> find_unlisted_rival(aio::Context& context, const Stored& stored,
                                        const SealedPart& file);

// Store::publish(), but each file that would be replaced is first given a durable second name, and
// is added to `kept`. It keeps its inode, and so its owner and its mode. The target of a link is
// not touched, so its own path is reported.
void publish_keeping(aio::Context& context, const Place& directory, const Manifest& manifest,
                     std::vector<KeptFile>& kept);

// A repair that was killed may have put small files at their paths without a sync, and only its
// drafts show that. If the seal has such drafts, this syncs the folders of all its small files.
void sync_after_killed_repair(aio::Context& context, const Stored& stored);

// Removes the sealed files and the folder of `stored` if its manifest is gone. Call it after a
// rewrite in place: a job that deletes the checkpoint during the rewrite has to leave the folder,
// and the rewrite may then put sealed files into it. A failure is only a warning.
void clear_if_deleted(aio::Context& context, const Stored& stored);

} // namespace dscheckpoint::store
