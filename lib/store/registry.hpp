// From a place to the store that serves it.
#pragma once

#include "store/commits.hpp"
#include "store/store.hpp"

namespace dscheckpoint::store {

// What serves one kind of place.
struct Driver {
  std::function<std::unique_ptr<Store>(aio::Context&, const Place&)> open_store;
  std::function<std::unique_ptr<Commits>(aio::Context&, const Place&)> open_commits;
};

// From now on, paths that start with SCHEME:// go to `driver`. All other paths are local. Call it
// before any operation starts.
void serve(std::string_view scheme, Driver driver);

// A credential_process for when neither the variables nor the AWS profile give credentials. Set it
// before any operation starts.
std::string& last_credential_process();

std::unique_ptr<Store> open(aio::Context& context, const Place& place);
std::unique_ptr<Commits> commits(aio::Context& context, const Place& place);
// An object's place is that of its store, followed by its name.
std::shared_ptr<Object> open_object(aio::Context& context, const Place& object,
                                    ReadHints hints = {});
std::optional<ObjectStatus> object_status(aio::Context& context, const Place& object);

// Keeps what the context creates from now on as private as the checkpoint in `directory`: its
// manifest, shards and sealed files. A bucket has no modes, and sets no limit.
void add_source(aio::Context& context, const Place& directory, const Manifest& manifest);
// The same for one file or folder. One that cannot be examined gives the operation nothing, and is
// passed over.
void add_source_if_readable(aio::Context& context, const Place& path);

} // namespace dscheckpoint::store
