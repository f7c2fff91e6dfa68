#pragma once

#include "runtime/device/gpu/base/Binding.h"
#include "runtime/support/Error.h"

#include <functional>

namespace lfc::runtime::gpu {

/// What a vendor's function returns: 0 for success.
using Status = int;
template <typename... Arguments>
using Call = Status (*)(Arguments...);

/// The machine lacks a vendor's library or GPU, rather than having one that is broken.
struct Absent : InputError {
  using InputError::InputError;
};

/// A vendor's shared library. It is never unloaded, as they do not all survive that. Failures are
/// InputErrors.
class Library {
public:
  /// The first that opens of a description's `section`.files. But for the driver, both
  /// constructors then look where pip puts the description's `sdk.python_package`.
  Library(Binding binding, std::string section);
  /// A library that lfc knows by its header: on the loader's path, or else in the SDK's lib64.
  /// `package` says what to install. A copy whose file is named after a version before `oldest`,
  /// such as "9.15.1", is passed over.
  Library(const Binding &binding, const std::string &file, const std::string &package,
          std::string oldest = "");

  /// A function of the type that it is assigned to.
  struct Symbol {
    void *address;
    template <typename Function>
    operator Function *() const { // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function *>(address);
    }
  };
  /// The function that the description gives a role.
  Symbol required(std::string_view role) const;
  /// Null if it gives that role none.
  Symbol optional(std::string_view role) const;
  /// The description's number for a constant of this library.
  int value(std::string_view name) const;

  Symbol named(const std::string &name) const { return firstOf({&name, 1}, ""); }
  void *handle() const { return library; }

  /// Tells this build of the library from any other.
  std::string stamp() const;

  /// The stamps of the libraries that this thread opens during `work`.
  static std::string stampsOpenedBy(const std::function<void()> &work);

  const Binding binding;

private:
  void open(const std::vector<std::string> &places, std::string_view what, std::string_view advice);
  /// Adds to `tried` if it fails.
  bool tryToOpen(const std::string &place, std::vector<std::string> &tried);
  bool tryPythonPackages(const std::vector<std::string> &places, std::vector<std::string> &tried);
  Symbol firstOf(std::span<const std::string> names, std::string_view key) const;

  std::string section, oldest, file;
  void *library = nullptr;
};

/// The stamp of the program or library that holds this runtime.
std::string stampOfRuntime();

} // namespace lfc::runtime::gpu

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a declarator
#define LFC_QUOTE(text) #text
/// Declares a member that points to `library`'s function of the same name. Macros are expanded
/// first, so it finds the version that a call through the header would.
#define LFC_IMPORT(name) decltype(&::name) name = library.named(LFC_QUOTE(name))
// NOLINTEND(bugprone-macro-parentheses)
