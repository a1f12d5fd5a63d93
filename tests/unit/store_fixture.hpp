// A new place in each kind of store, for tests that must pass on all of them.
#pragma once

#include "base/text.hpp"
#include "store/registry.hpp"
#include "store/saves.hpp"
#include "unit/common.hpp"
#include "unit/memory_store.hpp"

namespace dscheckpoint::testing {

// A bucket of a real server, from the stage `buckets`. With one, only that store is tested.
inline const char* test_bucket() { return std::getenv("DSCHECKPOINT_TEST_BUCKET"); }

inline std::vector<std::string> store_kinds() {
  if (test_bucket() != nullptr) return {"bucket"};
  return {"files", "memory"};
}

// A new store joins the tests by its name above, and its place below.
#define EACH_STORE() GENERATE(from_range(store_kinds()))

struct StoreFixture {
  explicit StoreFixture(const std::string& kind)
      : root(kind == "files"    ? scratch.path()
             : kind == "memory" ? new_memory_place()
                                : fs::path(test_bucket()) / store::new_id()),
        path(root / "checkpoint"), place(store::open(context, path)),
        commits(store::commits(context, path)) {}

  [[nodiscard]] std::string get(std::string_view name) const {
    const auto object = place->open(name, {});
    REQUIRE(object != nullptr);
    return object->read_start(UINT64_MAX);
  }

  void put(std::string_view name, std::string_view bytes) const {
    place->with_place([&] {
      const auto out = place->create("draft", {});
      out->append(bytes_of(bytes));
      out->finish();
      place->promote("draft", name, true);
    });
  }

  // Those of a place that is there or not.
  [[nodiscard]] Names names() const {
    if (place->presence() == store::Presence::absent) return {};
    const std::vector<std::string> listed = place->list();
    return {listed.begin(), listed.end()};
  }

  Scratch scratch;
  aio::Context context{{}};
  store::Place root;
  store::Place path;
  std::unique_ptr<store::Store> place;
  std::unique_ptr<store::Commits> commits;
};

} // namespace dscheckpoint::testing
