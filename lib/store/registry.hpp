// From a path to the store that serves it.
#pragma once

#include "store/store.hpp"

namespace dscheckpoint::store {

// From now on, paths that start with SCHEME:// go to `opener`. All others are files. Call it
// before any operation starts.
using Opener = std::function<std::unique_ptr<Store>(aio::Context&, const Path&)>;
void serve(std::string_view scheme, Opener opener);
bool is_file_path(const Path& path);

// A credential_process for when neither the variables nor the AWS profile give credentials. Set it
// before any operation starts.
std::string& last_credential_process();

// Serves gs:// and az://. The shell command gets a process ID as a last argument, starts a gateway
// that lasts as long as that process, and prints the path of its socket.
void serve_through_gateway(std::string command);
std::string& gateway_command();

// As aio::locate(), but a URL that is served stays one.
Path locate(const Path& typed);
Path locate(aio::Context& context, const Path& typed);
Path key_of(const Path& typed); // the same for the spellings of one place, links aside

// For paths that have been located. A place inside one is `place / name`, and so is an object.
std::unique_ptr<Store> open(aio::Context& context, const Path& place);
std::shared_ptr<Object> open_object(aio::Context& context, const Path& path, ReadHints hints = {});
std::optional<ObjectStatus> object_status(aio::Context& context, const Path& path);

// Keeps what the context creates from now on as private as the checkpoint in `directory`: its
// manifest, shards and sealed files. A bucket has no modes, and sets no limit.
void add_source(aio::Context& context, const Path& directory, const Manifest& manifest);
// The same for one file or folder. One that cannot be examined gives the operation nothing, and is
// passed over.
void add_source_if_readable(aio::Context& context, const Path& path);

} // namespace dscheckpoint::store
