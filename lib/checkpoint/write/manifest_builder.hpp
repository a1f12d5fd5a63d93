// A save's contents, checked and turned into a manifest that only lacks shards and extents.
#pragma once

#include "dscheckpoint/save.hpp"

namespace dscheckpoint::checkpoint {

// One run of bytes to store: a piece of a tensor, or a file's own data.
struct Item {
  const Data* data;
  DType dtype;
  const std::string* name; // null for a segment of the index
  bool is_file;
  std::vector<Extent>* extents; // points into the builder's manifest
};

// A sealed file, whose bytes are its items one after another.
struct SealedItems {
  const std::string* path;
  std::vector<Item> items;
};

// The items point into `contents` and into `manifest`, so a builder must not outlive `contents`.
struct ManifestBuilder {
  // With `held`, builds one rank's part of a group's manifest. The part lists the `held` tensors
  // first, and its pieces need not cover any tensor completely.
  explicit ManifestBuilder(const Contents& contents, const std::vector<TensorInfo>* held = nullptr);
  ManifestBuilder(const ManifestBuilder&) = delete;
  ManifestBuilder& operator=(const ManifestBuilder&) = delete;

  Manifest manifest;
  std::vector<Item> items; // in the order to store them; none is empty
  std::vector<SealedItems> sealed;
};

} // namespace dscheckpoint::checkpoint
