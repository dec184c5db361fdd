import pytest

from tao_airflow.training.metric_names import direction_of
from tao_airflow.training.tao.networks.catalog import find_network, network_names


@pytest.mark.parametrize(
    ("names", "direction"),
    [
        ("val_loss val/mse wer perplexity top1_error accuracy_loss val_mae val_at_loss", "minimize"),
        ("val_acc_1 val_mAP50 mIoU terrain_iou f1_score", "maximize"),
        ("val_2DMPE val/abs_rel val/epe val_fpr fpr_at_95_recall", "minimize"),
        ("val_3DIoU recall_at_fpr precision@fpr", "maximize"),
        ("score mean_confidence acc_error glossiness knn_distance", None),
    ],
)
def test_a_direction_is_known_only_from_whole_words(names, direction):
    assert set(map(direction_of, names.split())) == {direction}


@pytest.mark.parametrize("name", network_names())
def test_every_metric_that_ranks_a_network_has_its_direction(name):
    lower = ("loss", "train_loss", "val_loss", "val/loss", "fid50k_full")
    for metric in find_network(name).ranked_by:
        assert direction_of(metric) == ("minimize" if metric in lower else "maximize"), metric
