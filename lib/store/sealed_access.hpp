// The owners and modes of a seal's objects, and of the files that a repair writes.
//
// Each such file is created within the context's privacy limit, which is the narrowest of all
// sources, and is given its own permissions once it is complete. So it is never readable by more
// people than it will be in the end. On a system without modes all of this has no effect.
#pragma once

#include "aio/privacy.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::store {

// A seal has this key in its metadata if its objects were given the permissions of SealAccess.
inline constexpr const char* seal_access_key = "permissions";

// Who may read each object of a new seal. Only the folders inside the sealed one count, so the
// result stays right when the sealed folder is moved or opened to more people.
class SealAccess {
public:
  struct File {
    aio::Permissions permissions; // for the objects that hold its checksums and its parity
    bool is_open = false;         // whoever may read the manifest may also read this file
    std::size_t group = 0;        // files with the same number have the same readers
  };

  // `paths` are those of the files from `sealed`, or "" if `sealed` is a file. The context's later
  // creations are limited to those who may read everything.
  SealAccess(aio::Context& context, const Path& sealed, const std::vector<std::string>& paths);

  [[nodiscard]] const File& of_file(const std::string& path) const;
  // A folder whose names are hidden from some who may read other files, and who therefore cannot
  // use the seal.
  [[nodiscard]] const std::optional<Path>& private_folder() const { return private_folder_; }

  // Gives the objects of a staged seal their permissions.
  void apply(const Stored& staged) const;
  void apply_to_folder(const Path& seal) const;
  // Whether a committed seal of the same files has the readers that apply() would give it.
  [[nodiscard]] bool fits(const Stored& committed) const;

private:
  using Visit = std::function<void(const std::string& name, const aio::Permissions&)>;
  void for_each_object(const Manifest& manifest, const Visit& visit) const;

  aio::Context& context_;
  std::map<std::string, File> files_;
  aio::Permissions manifest_; // also for its backup and for the packs
  std::optional<Path> private_folder_;
};

// The permissions for what a repair writes. A replacement gets those of the file that it replaces.
// A lost file gets those of a file that had no more readers, or is private if there is none.
//
// Call a `for_` method before creating the draft, because it also narrows the context's limit.
class RepairAccess {
public:
  using Wanted = std::optional<aio::Permissions>; // none in a bucket

  RepairAccess(aio::Context& context, const Stored& stored);

  Wanted for_manifest(std::string_view name); // or its backup
  Wanted for_shard(std::size_t index);
  Wanted for_parity(std::size_t index);
  // `first_shard` is none for a small file.
  Wanted for_file(const SealedPart& file, std::optional<std::size_t> first_shard);

  // Applies `wanted` to a finished draft that will become `name`. Warns if the owner cannot be
  // kept.
  void give(const Wanted& wanted, std::string_view draft, std::string_view name);
  void make_folders(const SealedPart& file); // those that are missing on the way to it

private:
  Wanted like(const Path& original, const std::vector<std::string>& relatives);
  [[nodiscard]] bool trusts_relatives() const;

  aio::Context& context_;
  const Stored& stored_;
};

} // namespace dscheckpoint::store
