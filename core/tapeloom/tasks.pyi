# Shows the built-ins to type checkers. Written by tests/test_public_surface.py.
from tapeloom_plugins.formats.recur.training import recur_streams as recur_streams
from tapeloom_plugins.tasks.finetune.edits import inputs_to_parameters as inputs_to_parameters
from tapeloom_plugins.tasks.finetune.edits import replace_head as replace_head
from tapeloom_plugins.tasks.finetune.edits import set_input_shapes as set_input_shapes
from tapeloom_plugins.tasks.finetune.preparing import prepare_finetuning as prepare_finetuning
from tapeloom_plugins.tasks.finetune.task import finetune as finetune
from tapeloom_plugins.tasks.finetune.task import write_gradients as write_gradients
from tapeloom_plugins.tasks.forecast.forecaster import Forecaster as Forecaster
from tapeloom_plugins.tasks.forecast.series import Series as Series
from tapeloom_plugins.tasks.sklearn.estimators import TapeloomClassifier as TapeloomClassifier
from tapeloom_plugins.tasks.sklearn.estimators import TapeloomRegressor as TapeloomRegressor
from tapeloom_plugins.tasks.table_files.options import ReadingOptions as ReadingOptions
from tapeloom_plugins.tasks.tables.model import TableModel as TableModel
from tapeloom_plugins.tasks.tables.recipe import TableRecipe as TableRecipe
from tapeloom_plugins.tasks.text.model import TextModel as TextModel
from tapeloom_plugins.tasks.text.recipe import TextRecipe as TextRecipe
from tapeloom_plugins.tools.report.page import write_report as write_report
