// Groups of ranks, and a Python object as their key-value store.
#include "checkpoint/group/coordinator.hpp"
#include "checkpoint/group/exchange.hpp"
#include "format/notes.hpp"
#include "python/native/binding.hpp"

namespace dscheckpoint::python {
namespace {

using Path = std::filesystem::path;

class PythonStore final : public KeyValueStore {
public:
  explicit PythonStore(nb::object store) : store_(store.release()) {}
  PythonStore(const PythonStore&) = delete;
  PythonStore& operator=(const PythonStore&) = delete;

  // Any thread may let go of it last, and need not wait for the GIL.
  ~PythonStore() override {
    if (Py_IsInitialized() == 0) return;
    const auto release = [](void* store) {
      Py_DecRef(static_cast<PyObject*>(store));
      return 0;
    };
    Py_AddPendingCall(release, store_.ptr());
  }

  void set(const std::string& key, const std::string& value) override { call("set", key, &value); }
  void append(const std::string& key, const std::string& value) override {
    call("append", key, &value);
  }
  std::optional<std::string> get(const std::string& key) override { return call("get", key); }
  void remove(const std::string& key) override { call("remove", key); }

private:
  std::optional<std::string> call(const char* name, const std::string& key,
                                  const std::string* value = nullptr) {
    const HeldGil held;
    try {
      const nb::object method = store_.attr(name);
      const nb::object result =
          value == nullptr ? call_python(method, key)
                           : call_python(method, key, nb::bytes(value->data(), value->size()));
      if (result.is_none()) return std::nullopt;
      const auto bytes = nb::cast<nb::bytes>(result);
      return std::string(bytes.c_str(), bytes.size());
    } catch (const nb::python_error& error) {
      const std::string words = nb::str(error.value()).c_str();
      throw std::runtime_error(words.substr(0, words.find('\n'))); // a C++ stack trace may follow
    }
  }

  nb::handle store_;
};

// Calls a Python function that returns either text, or a failure as fault_of() describes it.
template <class... Arguments>
std::string text_from(nb::handle function, const Arguments&... arguments) {
  const HeldGil held;
  const nb::object result = call_python(function, arguments...);
  if (!nb::isinstance<nb::str>(result)) throw_if_failed(result);
  return nb::cast<std::string>(result);
}

std::string exchange_text(const SharedGroup& self, const Path& place, std::uint32_t topic,
                          nb::handle work, nb::handle combine, const std::string& advice) {
  const IoOptions options = interruptible({});
  const ReleasedGil released;
  checkpoint::CallId call(self.group.get(), place, checkpoint::Topic{topic});
  call.absence_advice = advice;
  return checkpoint::exchange(
      call, [&] { return text_from(work); },
      [&](const std::vector<std::string>& results) { return text_from(combine, results); },
      options);
}

} // namespace

Fault fault_from(nb::handle failure) {
  return {.kind = format::error_kind_named(nb::cast<std::string>(failure[0])),
          .cause = nb::cast<std::string>(failure[1]),
          .os_code = nb::cast<int>(failure[2])};
}

void throw_if_failed(nb::handle failure) {
  if (!failure.is_none()) throw Error(fault_from(failure));
}

void bind_groups(nb::module_& module) {
  nb::class_<SharedGroup>(module, "Group")
      .def("__init__",
           [](SharedGroup* self, std::uint32_t rank, std::uint32_t size, std::string_view job,
              std::int64_t timeout_ms) {
             new (self) SharedGroup{
                 std::make_shared<Group>(rank, size, job, std::chrono::milliseconds(timeout_ms))};
           })
      .def("__init__",
           [](SharedGroup* self, std::uint32_t rank, std::uint32_t size, const nb::object& store,
              std::int64_t timeout_ms) {
             const auto shared = std::make_shared<PythonStore>(store);
             const IoOptions options = interruptible({});
             new (self) SharedGroup{without_gil([&] {
               return std::make_shared<Group>(rank, size, shared,
                                              std::chrono::milliseconds(timeout_ms), options);
             })};
           })
      .def(
          "set_store",
          [](const SharedGroup& self, const nb::object& store) {
            self.group->set_store(store.is_none() ? nullptr : std::make_shared<PythonStore>(store));
          },
          nb::arg().none())
      .def("call_count",
           [](const SharedGroup& self, const Path& path) { return self.group->call_count(path); })
      .def("withdraw",
           [](const SharedGroup& self, const Path& place, std::uint32_t topic, nb::handle failure) {
             const auto why = std::make_exception_ptr(Error(fault_from(failure)));
             const ReleasedGil released;
             checkpoint::withdraw({self.group.get(), place, checkpoint::Topic{topic}}, why, {});
           })
      .def("exchange", exchange_text)
      .def(
          "is_awaited",
          [](const SharedGroup& self, const Path& place, std::uint32_t topic) {
            using checkpoint::CallId;
            return is_awaited(
                CallId(self.group.get(), place, checkpoint::Topic{topic}, CallId::Turn::peek), {});
          },
          Released());
}

} // namespace dscheckpoint::python
