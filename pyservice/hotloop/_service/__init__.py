"""The gradient service. Importing this package needs no extra, but most of its modules do.

`app.create_app(Settings(...), models)` is the HTTP app, which serves the stateless routes itself.
It hands the rest to a `messages.Models`: by default `local.LocalModels`. That gives each model an
`owner.Owner(name, folder, limits)`, which starts from its own folder, answers `handle(Call) ->
Reply` one call at a time, has `size` (its bytes; 0 if there is no model), and `close()`.
"""
